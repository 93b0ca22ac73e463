"""The losses and pixels of release 5f90b24, through the public API alone. A neutral change leaves these files alone.

To add a case, add its table and run this file with HVDTRAIN_ADD_GOLDEN=1, which never replaces a value.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hvdtrain
from hvdtrain.cli import main
from tests import user_models
from tests.jobs import write_table

HERE = Path(__file__).parent


def table(every_phase=None, **changes):
    """The second phase is small enough for the decoder to shrink its images."""
    return {
        "ranks": 2,
        "bn_statistics": "moving",
        "every_phase": {"data_dir": "64", "batch_size": 6} | (every_phase or {}),
        "phases": [
            {"epoch": [0, 1], "lr": [0.01, 0.05], "image_size": [40, 48]},
            {"epoch": [1, 3], "lr": [0.05, 0.005], "lr_method": "cosine", "image_size": 12},
        ],
        **changes,
        "eval": {"crop": "squash", "crop_fraction": 0.8} | changes.get("eval", {"image_size": 20, "batch_size": 5}),
    }


LOSSES = {
    "nesterov": table(model="resnet8"),
    "adamw with mixing": table(
        {"mixup": 0.4, "cutmix": 1},
        model="tests.user_models:small",
        optimizer="adamw",
        ema=0.5,
        clip_norm=1,
        label_smoothing=0.1,
    ),
    "lars with xla": table(model="tests.user_models:without_dropout", optimizer="lars", lars_trust=0.5, xla=True),
}
PIXELS = {
    "random crops": table(),
    "whole images": table({"crop_area": 1, "flip": False}, eval={"image_size": 24, "crop": "rect", "batch_size": 5}),
    "narrow crops": table(
        {"crop_area": [0.02, 0.3], "crop_aspect": [0.3, 3]},
        seed=5,
        eval={"image_size": 70, "crop": "center", "interpolation": "bicubic"},
    ),
}
EFFECTS = {
    "jitter": {"color_jitter": 0.4},
    "shear and zoom": {"shear": 10, "zoom": 0.2},
    "randaugment": {"randaugment": {"layers": 1, "magnitude": 12}},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """JPEGs of several shapes, colour and grey, that `prepare` keeps as they are."""
    root = tmp_path_factory.mktemp("golden")
    random = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 9)):
        for number in range(count):
            coarse = random.integers(0, 160, (5, 5, 3)) + 90 * np.eye(3, dtype=int)[number % 3]
            size = [(64, 64), (85, 64), (64, 97), (51, 40)][number % 4]
            picture = Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
            (folder := root / "source" / split / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
            picture.convert("L" if number == 7 else "RGB").save(folder / f"{number}.jpg", quality=90)
    assert main(["prepare", str(root / "source"), str(root / "data"), "--sizes", "64", "--workers", "1"]) == 0
    return root / "data"


def golden(file, name, found):
    stored = json.loads((HERE / file).read_text())
    if name not in stored and os.environ.get("HVDTRAIN_ADD_GOLDEN"):
        stored[name] = found
        (HERE / file).write_text(json.dumps(stored, indent=1) + "\n")
    return stored[name]


def train(values, data, folder, callback=None):
    flags = {"data_dir": data, "log_dir": folder / "run", "display_every": 1, "tensorboard": False, "device": "cpu"}
    hvdtrain.train(write_table(folder, values), callback, **flags)


def batches_seen(values, data, folder):
    """By training and evaluation, in order. The blank batches that precede step 0 are left out."""
    user_models.seen.clear()
    train(values | {"model": "tests.user_models:spy", "mean": 0, "std": 1}, data, folder)
    return [batch.astype(np.uint8) for batch in user_models.seen if batch.any()]


@pytest.mark.parametrize("name", LOSSES)
def test_losses(data, tmp_path, name):
    losses = []
    train(LOSSES[name], data, tmp_path, lambda record: losses.append(record["loss"]))
    assert losses == pytest.approx(golden("losses.json", name, losses), abs=2e-4)  # CPUs sum in different orders


def test_measuring_batch_norm_moves_no_training_loss(data, tmp_path):
    name = "adamw with mixing"
    records = []
    train(LOSSES[name] | {"bn_statistics": "measured"}, data, tmp_path, records.append)
    pairs = zip(records, golden("losses.json", name, None), strict=True)
    found, stored = zip(*((record["loss"], loss) for record, loss in pairs if record["kind"] == "train"), strict=True)
    assert found == pytest.approx(stored, abs=2e-4)


@pytest.mark.parametrize("name", PIXELS)
def test_pixels(data, tmp_path, name):
    batches = batches_seen(PIXELS[name], data, tmp_path)
    digests = [f"{batch.shape} {hashlib.sha256(batch.tobytes()).hexdigest()[:16]}" for batch in batches]
    assert digests == golden("pixels.json", name, digests)


@pytest.mark.parametrize("name", EFFECTS)
def test_pixels_with_effects(data, tmp_path, name):
    """Libraries round differently, and differ in the one pixel where a turned picture meets the grey around it."""
    phases = [{"epoch": [0, 2], "lr": 0, "image_size": 32}]
    batches = batches_seen(table(EFFECTS[name], phases=phases), data, tmp_path)
    found = np.stack([batch for batch in batches if batch.shape[1] == 32])
    file = HERE / f"{name.replace(' ', '-')}.png"
    if not file.exists() and os.environ.get("HVDTRAIN_ADD_GOLDEN"):
        Image.fromarray(np.vstack([np.hstack(batch) for batch in found])).save(file, optimize=True)
    expected = np.asarray(Image.open(file)).reshape(len(found), 32, -1, 32, 3).swapaxes(1, 2)
    is_close = np.abs(found - expected.astype(int)) <= 2
    assert is_close.mean(axis=(2, 3, 4)).min() > 0.87
    assert is_close[:, :, 8:24, 8:24].all()
