import csv
import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import hvdtrain
from hvdtrain.input.views import crop_and_resize
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import load_pretrained
from hvdtrain.serving.audit.findings import Copy, judge_labels, near_copies
from hvdtrain.tasks.features import unit_length
from tests.jobs import Job, write_pictures


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_embed_gives_the_exported_models_features_and_names_what_it_cannot_read(cli, trained, tmp_path):
    photos = write_pictures(tmp_path / "photos", {"any": 9})
    (photos / "any/broken.jpg").write_bytes(b"no image")
    assert "broken.jpg: is not an image" in cli(
        "embed", trained, photos, "--out", tmp_path / "a.npz", "--batch_size", 4, expect=2
    )
    found = np.load(tmp_path / "a.npz")
    assert found["paths"].tolist() == sorted(map(str, photos.rglob("*.png")))

    model = load_pretrained(str(trained))
    crops = [crop_and_resize(model.view, np.array(Image.open(it)), model.view.image_size) for it in found["paths"]]
    expected = Standalone(model).features(keras.ops.cast(np.stack(crops), "float32"))
    np.testing.assert_allclose(found["embeddings"], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.ranks
def test_ranks_share_a_prepared_set(trained, tiny_data, tmp_path):
    assert hvdtrain.embed(trained, tiny_data, out=tmp_path / "one.npz", prefix="validation")["count"] == 101
    Job(["embed", trained, tiny_data, "--out", tmp_path / "three.npz", "--prefix", "validation"], ranks=3).finish()
    one, three = (np.load(tmp_path / name) for name in ("one.npz", "three.npz"))
    assert one["paths"].tolist() == three["paths"].tolist() and len(set(one["paths"])) == 101
    np.testing.assert_allclose(one["embeddings"], three["embeddings"], atol=1e-5)


def test_eval_scores_a_folder_of_photos_as_it_does_the_prepared_set(cli, trained, tiny_data):
    photos, prepared = (
        json.loads(cli("eval", trained, it, "--json")) for it in (tiny_data.parent / "source/val", tiny_data)
    )
    assert photos["count"] == 101 and photos["top1"] == pytest.approx(prepared["top1"], abs=0.03)
    low, high = photos["top1_low"], photos["top1_high"]
    assert low <= photos["top1"] <= high and 0.03 < high - low < 0.2


def clusters(count, classes=5, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    features = 0.7 * random.standard_normal((classes, 64))[labels] + random.standard_normal((count, 64)) + 3
    return unit_length(features).astype(np.float32), labels


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_come_first(seed):
    features, labels = clusters(400, seed=seed)
    given = np.where(np.arange(400) < 20, (labels + 1) % 5, labels)
    verdicts = judge_labels(features, given, [])
    assert np.sum(np.argsort(-verdicts.confidence)[:30] < 20) >= 18
    assert np.mean(verdicts.suggested[:20] == labels[:20]) >= 0.9


def test_copies_do_not_vouch_for_each_other_and_a_lone_image_is_not_judged():
    features, labels = clusters(100)
    features = np.vstack([features, features[[0] * 3], clusters(1, seed=1)[0]])
    labels = np.append(labels, [5, 5, 5, 6])
    labels[0] = 5
    copies = near_copies(features, 0.95)
    assert {(it.row, it.other) for it in copies} == {(0, 100), (0, 101), (0, 102), (100, 101), (100, 102), (101, 102)}
    assert np.flatnonzero(np.isnan(judge_labels(features, labels, copies).confidence)).tolist() == [
        0,
        100,
        101,
        102,
        103,
    ]
    assert near_copies(features[[0, 100]], 0.95) == [Copy(0, 1, pytest.approx(1))]


def test_audit_writes_its_findings_and_keeps_names_as_text(cli, trained, tmp_path):
    photos = write_pictures(tmp_path / "photos", {"train": 60, "val": 20})
    (photos / "train/class0/4.png").rename(photos / "train/class1/<b>.png")
    shutil.copy(photos / "train/class2/2.png", photos / "val/class2/copy.png")
    words = ["audit", photos, "--pretrained", trained, "--similarity", 0.999999, "--out"]
    found = json.loads(cli(*words, tmp_path / "out", "--json"))
    labels = rows_of(tmp_path / "out/labels.csv")
    assert found["images"] == len(labels) == 81
    assert [labels[0][key] for key in ("source", "label", "suggested")] == ["train/class1/<b>.png", "class1", "class0"]
    pairs = [{it["source"], it["copy_of"]} for it in rows_of(tmp_path / "out/duplicates.csv")]
    assert {"train/class2/2.png", "val/class2/copy.png"} in pairs
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;.png" in page and "<b>.png" not in page and "different splits" in page

    (tmp_path / "labels.csv").write_text("file,label\n")
    assert "was not written by `audit`" in cli(*words, tmp_path, expect=2)
    assert (tmp_path / "labels.csv").read_text() == "file,label\n"
