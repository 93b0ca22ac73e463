"""Exports a folder that timm or transformers loads as its own."""

import tempfile
from pathlib import Path

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.models.hub.family import Library
from hvdtrain.models.hub.files import CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_FILE
from hvdtrain.models.hub.writing import PRODUCER, model_files
from hvdtrain.models.pretrained import Pretrained, load_pretrained
from hvdtrain.models.registry import feature_model
from hvdtrain.serving.staging import replace_files

_FILES = (WEIGHTS_FILE, PROCESSOR_FILE, CONFIG_FILE)
_TOLERANCE = 1e-3  # of the outputs' spread


def export_for(library: Library, trained: Pretrained, out_dir: Path) -> Path:
    _refuse_foreign_files(out_dir)
    try:
        files = model_files(trained.model(), trained.spec, trained.view, library)
        _check_agreement(files, trained, library)
    except InputError as error:
        raise InputError(f"{trained.source}: {error} Nothing was exported.") from error
    replace_files(out_dir, {name: files.get(name) for name in _FILES})
    return out_dir


def _refuse_foreign_files(out_dir: Path) -> None:
    """Other programs save models under the same names, and those must not be lost."""
    if not (present := [name for name in _FILES if (out_dir / name).is_file()]):
        return
    if WEIGHTS_FILE in present:
        with (out_dir / WEIGHTS_FILE).open("rb") as file:
            if f'"producer":"{PRODUCER}"'.encode() in file.read(100):
                return
    raise InputError(f"{out_dir}: holds a {present[0]} that `export` did not write. Choose another folder.")


def _check_agreement(files: dict[str, bytes], trained: Pretrained, library: Library) -> None:
    """Reads the files as the library would, and refuses them unless they compute what the model does.

    This catches each difference that a config cannot state, such as the epsilon of a layer norm, if it matters."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content)
        copy = load_pretrained(folder)
    images = np.random.default_rng(0).standard_normal((2, *trained.view.image_size, 3), np.float32)
    models = (it.model() if it.spec.classes else feature_model(it.model(), it.spec) for it in (trained, copy))
    expected, found = (np.asarray(model(images)) for model in models if model)
    if found.shape != expected.shape or not np.abs(found - expected).max() <= _TOLERANCE * np.ptp(expected):
        raise InputError(f"{library}'s form of this model would give other results. Check its model_options.")
