"""Reads a model's files from disk or from the Hugging Face Hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.locations import user_path

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02")  # the first bytes of a torch.save file, since and before PyTorch 1.6
_CONVERT = (
    "hvdtrain does not open PyTorch's own format, a pickle that can run any code. In PyTorch, call "
    f'safetensors.torch.save_model(model, "{WEIGHTS_FILE}").'
)


class ModelFiles:
    """A model's weights and config files. Each file is downloaded only when it is read.

    `source` is a file, a folder that holds model.safetensors, or OWNER/NAME on the Hub."""

    def __init__(self, source: str) -> None:
        path = user_path(source)
        self._source = source
        self._is_local = path.exists()
        self._weights = path / WEIGHTS_FILE if path.is_dir() else path
        if not self._is_local and (path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
            raise InputError("is neither a file, a folder, `keras` nor a Hugging Face OWNER/NAME.")

    def config(self) -> dict[str, Any]:
        """Returns the contents of config.json, or an empty dict if there is no such file."""
        return self._json(CONFIG_FILE)

    def processor(self) -> dict[str, Any]:
        return self._json(PROCESSOR_FILE)

    def tensors(self) -> dict[str, np.ndarray]:
        path = self._weights if self._is_local else self._download(WEIGHTS_FILE)
        if path is None or not path.exists():
            raise InputError(f"has no {WEIGHTS_FILE}. Save the weights as one file of that format and name. {_CONVERT}")
        try:
            return safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, OSError, TypeError, ValueError, AttributeError) as error:
            if _is_pickle(path):
                raise InputError(f"is no safetensors file. {_CONVERT}") from error
            raise InputError(f"is not a readable safetensors model: {error}.") from error

    def _json(self, name: str) -> dict[str, Any]:
        path = self._weights.with_name(name) if self._is_local else self._download(name)
        try:
            values = json.loads(path.read_bytes()) if path and path.exists() else {}
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"its {name} cannot be read: {error}.") from error
        if not isinstance(values, dict):
            raise InputError(f"its {name} should hold keys and their values.")
        return values

    def _download(self, name: str) -> Path | None:
        """Downloads a file from the Hub and returns its path.

        Returns None only if the Hub has said, now or earlier, that the file does not exist. An outage raises an error
        instead, so that it is not mistaken for a missing file."""
        require_extra("pretrained", "huggingface_hub", "Downloading pretrained weights")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the library is imported
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(huggingface_hub.hf_hub_download(self._source, name))
        except Exception as error:  # the errors of huggingface_hub and of its HTTP library share no base class
            if isinstance(error, LocalEntryNotFoundError):
                if huggingface_hub.try_to_load_from_cache(self._source, name) is huggingface_hub._CACHED_NO_EXIST:
                    return None
            elif isinstance(error, EntryNotFoundError):
                return None
            cause = str(error).partition("\n")[0]
            raise InputError(f"is no file or folder here, and its {name} cannot be downloaded: {cause}") from error


def _is_pickle(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4).startswith(_PICKLE_STARTS)
    return False
