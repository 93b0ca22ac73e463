"""Runs training inside a SageMaker training container, following SageMaker's conventions.

SageMaker starts the same container on every host. Each container starts its own ranks, which find each other through a
Gloo store on the first host, so the job needs no ssh keys.
"""

import http.client
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from hvdtrain.errors import EXIT_DONE, EXIT_FAILED, EXIT_STOPPED, HvdtrainError, InputError
from hvdtrain.launchers.gloo_host import Share, run_share
from hvdtrain.launchers.hyperparameters import training_flags
from hvdtrain.launchers.processes import Orders
from hvdtrain.launchers.relay import Relay
from hvdtrain.launchers.remote import python_module
from hvdtrain.launchers.rendezvous import serve_store
from hvdtrain.launchers.sagemaker_mirror import NOT_OF_THE_RUN, UploadedCopy
from hvdtrain.launchers.supervisor import STOP_SIGNALS
from hvdtrain.runs.folder import RunFolder
from hvdtrain.terminal import say
from hvdtrain.text_files import read_text

RUN_NAME = "imagenet_resnet"
_STORE_PORT = 29575
_MEETING_SECONDS = 3600  # a container starts only once its data is downloaded
_PARTING_SECONDS = 60
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class Container:
    root: Path
    hosts: list[str]
    host: str
    interface: str | None
    hyperparameters: dict[str, Any]
    channels: dict[str, Any]

    @property
    def is_first(self) -> bool:
        return self.host == self.hosts[0]

    def flags(self, scratch: Path) -> list[str]:
        """Returns the training flags, with the hyperparameters last so that they override the defaults.

        The default run folder is one that SageMaker restores after a spot interruption.
        """
        data = self.root / "input" / "data"
        channels = [path for path in data.glob("*") if path.is_dir()]
        data_dir = channels[0] if len(channels) == 1 else data / "training"
        given = {name: value for name, value in self.hyperparameters.items() if name != "ranks_per_host"}
        log_dir = self.root / "checkpoints" / RUN_NAME
        return [f"--data_dir={data_dir}", f"--log_dir={log_dir}", *training_flags(given, scratch)]

    def streams(self, data_dir: Path) -> bool:
        """Returns whether `data_dir` is streamed from S3, as in FastFile mode.

        Streaming fetches files as they are read. That suits sequential reads, but training reads at random.
        """
        for name, channel in self.channels.items():
            folder = self.root / "input" / "data" / name
            mode = channel.get("TrainingInputMode") if isinstance(channel, dict) else None
            if data_dir.is_relative_to(folder):
                if mode == "Pipe":
                    raise InputError(f"the channel {name} is in Pipe mode, and training needs files. Use File mode.")
                return mode == "FastFile" or _is_fuse(folder)
        return False

    def working_folder(self, log_dir: Path) -> Path:
        """Returns the folder that the run writes to.

        If SageMaker uploads `log_dir`, the run works elsewhere and `log_dir` receives a copy.
        """
        return self.root / "model" / RUN_NAME if log_dir.is_relative_to(self.root / "checkpoints") else log_dir

    @contextmanager
    def mirroring(self, log_dir: Path) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_first and (run := self.working_folder(log_dir)) != log_dir:
                (mirror := UploadedCopy(run, log_dir)).restore()
                stack.enter_context(mirror.following())
            yield

    def ranks_per_host(self) -> int | None:
        if (value := self.hyperparameters.get("ranks_per_host")) is None:
            return None
        if not (text := str(value).strip("'\" ")).isdecimal() or int(text) < 1:
            raise InputError(f"the hyperparameter ranks_per_host must be a whole number of at least 1, not {value!r}.")
        return int(text)


def job_name() -> str:
    """Returns the training job's name, which stays the same when the job restarts after a spot interruption."""
    return os.environ.get("TRAINING_JOB_NAME", "unnamed")


def root_folder() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def read_container(root: Path) -> Container:
    path = root / "input" / "config" / "resourceconfig.json"
    resources = _read_object(path)
    host = resources.get("current_host", "localhost")
    hosts = resources.get("hosts", [host])
    if not (isinstance(hosts, list) and all(isinstance(name, str) for name in hosts) and host in hosts):
        raise InputError(f"{path}: `hosts` must be a list of names that includes `current_host`, {host!r}.")
    hyperparameters = _read_object(path.with_name("hyperparameters.json"))
    channels = _read_object(path.with_name("inputdataconfig.json"))
    return Container(root, sorted(hosts), host, resources.get("network_interface_name"), hyperparameters, channels)


@contextmanager
def reporting_failure(root: Path) -> Iterator[None]:
    """Writes any error to output/failure. SageMaker shows the start of that file as the job's FailureReason."""
    try:
        yield
    except Exception as error:
        (root / "output").mkdir(parents=True, exist_ok=True)
        reason = str(error) if isinstance(error, HvdtrainError) else repr(error)
        (root / "output" / "failure").write_text(reason + "\n", encoding="utf-8", errors="backslashreplace")
        raise


def train(container: Container, program: Sequence[str], ranks: int, log_dir: Path, grace: float) -> int:
    """Runs this host's ranks, and returns their exit code. Raises unless the run finished or stopped cleanly."""
    with ExitStack() as stack:
        slots = [ranks]
        address = "127.0.0.1"
        interface = None
        if len(container.hosts) == 1:
            port = stack.enter_context(serve_store(address)).port
        else:
            address = container.hosts[0]
            port = _STORE_PORT
            interface = container.interface
            if container.is_first:
                stack.enter_context(serve_store("", port))
            slots = _meet(container, ranks)
            stack.callback(_part, container)
        index = container.hosts.index(container.host)
        variables = {"NCCL_DEBUG": "WARN", **({"NCCL_SOCKET_IFNAME": interface} if interface else {})}
        variables = {name: os.environ.get(name, value) for name, value in variables.items()}
        orders = stack.enter_context(Orders().from_signals(stop=STOP_SIGNALS, abort=[signal.SIGQUIT]))
        with Relay() as errors:
            share = Share(slots, index, address, port, interface, list(program), variables)
            code = run_share(share, orders, grace, stderr=errors.pipe)
        if code not in (EXIT_DONE, EXIT_STOPPED):
            failure = HvdtrainError(errors.first_error or f"a rank on {container.host} ended with status {code}.")
            failure.exit_code = code or EXIT_FAILED
            raise failure
        if container.is_first and RunFolder(log_dir).read_summary():
            _deliver(log_dir, container.root / "model", export=code == EXIT_DONE)
    return code


def _deliver(log_dir: Path, model_dir: Path, export: bool) -> None:
    """Copies the run to `model_dir`, and exports the model there if `export` is set.

    SageMaker uploads `model_dir` as the job's result, even if the job was stopped.
    """
    if "://" not in str(log_dir) and not log_dir.resolve().is_relative_to(model_dir.resolve()):
        ignored = shutil.ignore_patterns(*NOT_OF_THE_RUN)
        shutil.copytree(log_dir, model_dir / RUN_NAME, ignore=ignored, dirs_exist_ok=True)
    if (
        export
        and subprocess.run(python_module("hvdtrain", "export", str(log_dir), str(model_dir / "export"))).returncode
    ):
        raise HvdtrainError(f"training is done, but `hvdtrain export` failed. The run is in {log_dir}.")


def _meet(container: Container, ranks: int) -> list[int]:
    """Waits until every container is up, and returns how many ranks each has."""
    say(f"{container.host}: waiting for all of {', '.join(container.hosts)}")
    answers = _exchange(container, "ranks", ranks, container.hosts, _MEETING_SECONDS)
    if absent := [host for host in container.hosts if host not in answers]:
        raise HvdtrainError(
            f"{container.host} has not heard of {', '.join(absent)} in {_MEETING_SECONDS} s. "
            "In a VPC, the job's security group must allow all TCP traffic from itself."
        )
    return [answers[host] for host in container.hosts]


def _part(container: Container) -> None:
    """Announces that this host is done. The first host waits for the others, because their ranks use its store."""
    if container.is_first:
        _exchange(container, "left", 0, container.hosts, _PARTING_SECONDS)
    else:
        _exchange(container, "left", 0, [], seconds=0)


def _exchange(container: Container, topic: str, value: int, hosts: Sequence[str], seconds: float) -> dict[str, int]:
    """Posts this host's value, and collects the values of `hosts` for up to `seconds`."""
    deadline = time.monotonic() + seconds
    answers = {}
    while True:
        # At first, the store may not be running and its host name may not resolve.
        with suppress(OSError, http.client.HTTPException):
            _request(container, "PUT", f"/{topic}/{container.host}", str(value))
            for host in hosts:
                if answer := _request(container, "GET", f"/{topic}/{host}"):
                    answers[host] = int(answer)
        if len(answers) == len(hosts) or time.monotonic() > deadline:
            return answers
        time.sleep(1)


def _request(container: Container, method: str, path: str, body: str | None = None) -> bytes:
    connection = http.client.HTTPConnection(container.hosts[0], _STORE_PORT, timeout=10)
    try:
        connection.request(method, path, body)
        return connection.getresponse().read()
    finally:
        connection.close()


def _is_fuse(folder: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    return any(mount.fstype.startswith("fuse") and folder.is_relative_to(mount.mountpoint) for mount in mounts)


def _read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path, _MAX_CONFIG_BYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: is not JSON: {error.msg}.") from error
    if not isinstance(value, dict):
        raise InputError(f'{path}: must hold one JSON object, such as {{"name": "value"}}.')
    return value
