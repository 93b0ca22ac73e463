"""The trackers that `--tracker` offers, and what each needs. Imports no client."""

import os
from dataclasses import dataclass

from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra


@dataclass(frozen=True)
class Service:
    title: str
    writer: str  # MODULE:CLASS in this package
    defaults: dict[str, str]  # defaults for the client's environment variables
    address_variable: str | None = None  # the variable for the server's address, if there is no usable default


# The key is also the name of the extra, and of the client's module.
SERVICES = {
    "mlflow": Service(
        "MLflow",
        "to_mlflow:MlflowWriter",
        {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            # If only the response was lost, the client's retry would create the run twice. Our retry first searches for
            # the run.
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        },
        address_variable="MLFLOW_TRACKING_URI",
    ),
    "wandb": Service(
        "W&B",
        "to_wandb:WandbWriter",
        {
            "WANDB_ERROR_REPORTING": "false",
            # These features would describe the forwarding process instead of the run, and would query cloud metadata
            # servers.
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_META": "true",
            "WANDB__DISABLE_MACHINE_INFO": "true",
            "WANDB_SAGEMAKER_DISABLE": "true",  # otherwise each start on SageMaker gets a random id instead of ours
            "WANDB_CONSOLE": "off",
            "WANDB_SILENT": "true",
        },
    ),
}


def check_usable(name: str) -> None:
    """Checks that the tracker's client is installed and configured.

    It contacts no server, because a server that is down must not prevent a run from starting."""
    require_extra(name, name, f"--tracker {name}")
    variable = SERVICES[name].address_variable
    if variable and not os.environ.get(variable, "").strip():
        raise InputError(
            f"--tracker {name} needs the server's address in {variable}, which is not set for rank 0. "
            f"Export it, and if rank 0 is on another host, give the launcher `-x {variable}`."
        )
