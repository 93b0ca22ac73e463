import csv
import io
import json
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

from tests.jobs import jpeg_of, summary

SERVER = """
import json, sys
sys.modules["hvdtrain"] = sys.modules["horovod"] = None  # importing either now fails
import keras, numpy as np, tensorflow as tf
folder, *files = sys.argv[1:]
signatures, jpegs = tf.saved_model.load(folder).signatures, [open(file, "rb").read() for file in files]
three = signatures["serving_default"](image_bytes=tf.constant(jpegs))
pixels = tf.io.decode_jpeg(jpegs[0], dct_method="INTEGER_ACCURATE")[None]
small = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3)).astype("float32")
print(json.dumps({
    "three": three["probabilities"].numpy().tolist(),
    "names": [name.decode() for name in three["top_names"].numpy()[:, 0]],
    "one": signatures["serving_default"](image_bytes=tf.constant(jpegs[:1]))["probabilities"].numpy().tolist(),
    "tensor": signatures["images"](images=pixels)["probabilities"].numpy().tolist(),
    "embedding": list(signatures["embedding"](image_bytes=tf.constant(jpegs))["embedding"].shape),
    "keras": list(keras.saving.load_model(folder + "/model.keras")(small).shape),
}))
"""


def with_orientation(pixels, orientation):
    exif = Image.Exif()
    exif[0x010F] = "a maker"
    exif[0x0112] = orientation
    return jpeg_of(pixels, exif=exif.tobytes())


@pytest.fixture
def pictures(tmp_path):
    random = np.random.default_rng(0)
    files = []
    for number, colour in enumerate([(200, 60, 60), (60, 200, 60), (60, 60, 200)]):
        pixels = (colour + random.normal(0, 40, (30, 20 + 9 * number, 3))).clip(0, 255).astype(np.uint8)
        files.append(tmp_path / "pictures" / f"{number}.jpg")
        files[-1].parent.mkdir(exist_ok=True)
        files[-1].write_bytes(with_orientation(pixels, 6 if number == 1 else 1))
    return files


def test_the_export_works_without_hvdtrain_and_agrees_with_predict(cli, trained, pictures, tmp_path):
    predicted = json.loads(cli("predict", trained, pictures[0].parent, "--json"))
    expected = [
        [it["probability"] for it in sorted(row["predictions"], key=lambda it: it["label"])] for row in predicted
    ]
    folder = cli("export", trained, tmp_path / "served").strip()
    assert folder == str(tmp_path / "served/1")
    served = subprocess.run(
        [sys.executable, "-c", SERVER, folder, *pictures], capture_output=True, text=True, timeout=300
    )
    assert served.returncode == 0, served.stderr
    result = json.loads(served.stdout)
    np.testing.assert_allclose(
        result["three"] + result["one"] + result["tensor"], expected + expected[:1] * 2, atol=1e-4
    )
    assert result["names"] == ["class0", "class1", "class2"]
    assert (result["embedding"], result["keras"]) == ([3, 3], [1, 4])


def test_csv_keeps_names_as_text_and_a_bad_file_loses_nothing(cli, trained, pictures, monkeypatch, capsys):
    monkeypatch.chdir(pictures[0].parent)
    shutil.copy(pictures[0], name := '=1+1,"x".jpg')
    rows = list(csv.DictReader(io.StringIO(cli("predict", trained, name, "--format", "csv", "--top_k", 2))))
    assert [(row["file"], row["rank"]) for row in rows] == [(f"'{name}", "1"), (f"'{name}", "2")]

    from hvdtrain.cli import main

    os.truncate(pictures[1], 100)
    assert main(["predict", str(trained), "1.jpg", "2.jpg", "--top_k", "1"]) == 2
    output = capsys.readouterr()
    assert "class2" in output.out and "1.jpg" in output.err


def test_eval_prints_the_summarys_object(cli, trained):
    assert json.loads(cli("eval", trained, "--json")) == pytest.approx(summary(trained)["eval"])
    assert "has no checkpoint '99'" in cli("eval", trained, "--checkpoint", 99, expect=2)


def test_each_epoch_leaves_a_feature_extractor(trained):
    files = sorted(trained.glob("hvdtrain-exports/*/features.keras"))
    assert [file.parent.name for file in files] == ["step-00000005", "step-00000010", "step-00000018"]
    assert keras.saving.load_model(files[0])(np.zeros((5, 20, 20, 3))).shape == (5, 3)
    assert list(trained.glob("hvdtrain-profile/**/*.xplane.pb"))


def test_the_report_is_one_page_with_names_as_text(cli, trained, tmp_path):
    cli("report", trained, trained, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Validation loss" in page and "class0" in page
    assert "&lt;b&gt;run" in page and "<b>" not in page
    assert "<script" not in page and 'href="http' not in page and page.count("src=") == page.count('src="data:')
    rows = list(csv.DictReader((tmp_path / "page-dawnbench-2.tsv").read_text().splitlines(), delimiter="\t"))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert float(rows[-1]["top1Accuracy"]) == pytest.approx(100 * summary(trained)["eval"]["top1"], abs=1e-3)
