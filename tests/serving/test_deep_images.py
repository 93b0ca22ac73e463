"""Images of more than 8 bits have one white, from `prepare` to the export."""

import json

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from tests.datasets.writers import encode, write_files
from tests.jobs import small_table, train


def frame(level, seed=0):
    return encode((level * np.random.default_rng(seed).uniform(0.9, 1, (24, 24))).astype(np.uint16), "PNG")


@pytest.mark.parametrize(("brightest", "white"), [(250, 255), (4000, 4095), (40_000, 65535)])
def test_frames_keep_their_order_of_brightness_across_chunks(tmp_path, brightest, white):
    files = {f"dark/{number}.png": frame(200) for number in range(70)} | {"light/last.png": frame(brightest)}
    assert prepare(write_files(tmp_path / "source", files), tmp_path / "data", [24]).white == white
    split = open_split(tmp_path / "data", "24", "train")
    means = [decode_rgb(jpeg).mean() for jpeg in split.read(np.arange(split.count))]
    np.testing.assert_allclose(means, np.where(split.labels, brightest, 200) * 0.95 * 256 / (white + 1), atol=1.5)


@pytest.mark.ranks
@pytest.mark.slow
def test_predict_eval_and_the_export_use_the_runs_white(tmp_path, cli):
    levels = {"dark": 240, "light": 3800}
    files = {f"{name}/{seed}.png": frame(level, seed) for name, level in levels.items() for seed in range(20)}
    prepare(write_files(tmp_path / "source", files), tmp_path / "data", [24], val_fraction=0.2)
    phases = [{"epoch": [0, 5], "lr": 0.05, "batch_size": 8, "image_size": 12}]
    train(small_table(ranks=1, phases=phases), tmp_path / "data", tmp_path / "run")

    (predicted,) = json.loads(cli("predict", tmp_path / "run", tmp_path / "source/dark/0.png", "--json"))
    assert predicted["predictions"][0]["name"] == "dark"
    cli("export", tmp_path / "run", tmp_path / "export")
    serve = tf.saved_model.load(tmp_path / "export/1").signatures["serving_default"]
    served = serve(image_bytes=tf.constant([files["dark/0.png"]]))["probabilities"].numpy()[0, 0]
    assert served == pytest.approx(predicted["predictions"][0]["probability"], abs=1e-4)

    night = write_files(tmp_path / "night", {"val/dark/0.png": frame(240), "val/light/0.png": frame(250)})
    prepare({"validation": night / "val"}, tmp_path / "test", [24])
    assert "--white 4095" in cli("eval", tmp_path / "run", "--data_dir", tmp_path / "test", expect=2)
