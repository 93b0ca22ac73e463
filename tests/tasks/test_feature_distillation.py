"""Training on photos that have no labels."""

import json
import shutil
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

import hvdtrain
from hvdtrain.cluster.connect import connect
from hvdtrain.models.pretrained import load_pretrained
from hvdtrain.runs.job import open_job
from hvdtrain.runs.options import JobOptions
from hvdtrain.strategy.loading import table_from_values
from hvdtrain.tasks.features import FeatureExtractor, unit_length
from hvdtrain.training import teacher_features
from hvdtrain.training.building import build_replica
from tests import jobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `data`, in which one of 121 unlabelled photos is a copy of a validation image, and `teacher`."""
    root = tmp_path_factory.mktemp("unlabelled")
    jobs.write_pictures(root / "source", {"train": 32, "val": 40})
    jobs.write_pictures(root / "photos", {"any": 120}, seed=1)
    shutil.copy(root / "source/val/class1/1.png", root / "photos/leak.png")
    hvdtrain.prepare(root / "source", root / "data", sizes=[24], unlabelled=root / "photos")
    hvdtrain.train(jobs.small_table(model="resnet8"), data_dir=root / "data", log_dir=root / "teacher", verbosity=0)
    return root


def student(folder, **changes):
    keys = {"task": "distill_features", "teacher": str(folder / "teacher"), "teacher_crops": 2, "optimizer": "adamw"}
    table = jobs.small_table(model="fastnet", model_options={"widths": [24]}, **keys) | changes
    table["phases"] = [phase | {"lr": 0.01} for phase in table["phases"]]
    return table


def test_the_split_has_no_copy_of_a_validation_image_and_no_other_use(cli, folder, tmp_path):
    census = json.loads(cli("inspect", folder / "data", "--verify", "--json"))
    assert census["splits"] == {"train": 32, "validation": 40, "unlabelled": 120}
    assert [it["path"] for it in census["left_out"]] == ["leak.png"]
    assert "have no labels" in cli("eval", folder / "teacher", "--prefix", "unlabelled", expect=2)
    cut = hvdtrain.prepare(folder / "source/val", tmp_path / "cut", val_fraction=0.2, unlabelled=folder / "source")
    assert cut["splits"] == {"train": 32, "validation": 8, "unlabelled": 64}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"teacher": None}, "needs images and a `teacher`"),
        ({"task": None, "teacher_crops": 4, "every_phase": {"prefix": "unlabelled"}}, "has no classes"),
        ({"every_phase": {"sampling": "balanced"}}, "has no classes"),
        ({"eval": {"knn": None}}, "only knn can score it"),
        ({"eval": {"prefix": "train"}}, "are the voters"),
        ({"teacher_temperature": 2}, "would be ignored"),
        ({"task": None}, "teacher_crops would be ignored"),
        ({"task": "distil_features"}, "Did you mean"),
    ],
)
def test_a_table_that_cannot_work_is_refused(tmp_path, changes, cause):
    with pytest.raises(hvdtrain.InputError, match=cause):
        table_from_values(student(tmp_path, **changes))


def test_each_target_is_the_teachers_feature_of_the_students_crop(folder):
    phase = {"epoch": [0, 3], "lr": 0.1, "batch_size": 20, "image_size": 16, "flip": False}
    job = open_job(table_from_values(student(folder, phases=[phase])), folder / "data")
    replica, _ = build_replica(job, connect("cpu"), JobOptions(), None)
    teacher = FeatureExtractor(load_pretrained(str(folder / "teacher")), replica.cluster.device, 120)
    by_epoch = []
    with closing(replica.batches(range(3))) as batches:
        for batch in batches:
            np.testing.assert_allclose(batch.labels, unit_length(teacher(batch.inputs.numpy())), atol=1e-3)
            by_epoch.append(batch.inputs.numpy()[np.argsort(batch.indices)])
    assert np.array_equal(by_epoch[0], by_epoch[2]) and not np.array_equal(by_epoch[0], by_epoch[1])


@pytest.mark.slow
@pytest.mark.ranks
def test_a_student_learns_resumes_exactly_and_serves_as_pretrained_weights(cli, folder, tmp_path, monkeypatch):
    table = student(folder)
    data = folder / "data"
    whole = hvdtrain.train(table, data_dir=data, log_dir=tmp_path / "whole", log_every=1)
    losses = [record["loss"] for record in jobs.records(tmp_path / "whole", "train")]
    assert losses[-1] < losses[0] / 2 and whole["eval"]["top1"] > 0.9
    assert json.loads(cli("eval", tmp_path / "whole", "--json")) == whole["eval"]
    assert "knows no classes" in cli("predict", tmp_path / "whole", folder / "photos", expect=2)

    with monkeypatch.context() as patch:  # a later run does not run the teacher
        patch.setattr(teacher_features, "FeatureExtractor", None)
        hvdtrain.train(table, data_dir=data, log_dir=tmp_path / "resumed", max_steps=5)
        assert (
            hvdtrain.train(table, data_dir=data, log_dir=tmp_path / "resumed")["weights_sha256"]
            == whole["weights_sha256"]
        )

    jobs.train(table, data, tmp_path / "ranks", ranks=3, env={"HVDTRAIN_CACHE": str(tmp_path / "empty")})
    on_ranks = [record["loss"] for record in jobs.records(tmp_path / "ranks", "train")]
    np.testing.assert_allclose(on_ranks[:6], losses[:6], atol=3e-4)  # Adam then magnifies the rounding
    assert jobs.summary(tmp_path / "ranks")["eval"]["top1"] == pytest.approx(whole["eval"]["top1"], abs=0.03)

    session = onnxruntime.InferenceSession(hvdtrain.export(tmp_path / "whole", tmp_path / "onnx", format="onnx"))
    assert [(it.name, it.shape) for it in session.get_outputs()] == [("embedding", ["batch", 24])]
    assert not (hvdtrain.export(tmp_path / "whole", tmp_path / "served") / "model.keras").exists()
    cli("report", tmp_path / "whole")
    tuned = jobs.small_table(model="auto", pretrained=str(tmp_path / "whole"))
    assert hvdtrain.train(tuned, data_dir=data, log_dir=tmp_path / "tuned")["eval"]["top1"] > 0.9


def test_photos_alone_are_enough(cli, folder, tmp_path):
    cli("prepare", "--unlabelled", folder / "photos", tmp_path / "data", "--sizes", 24)
    summary = hvdtrain.train(
        student(folder, eval="off"), data_dir=tmp_path / "data", log_dir=tmp_path / "run", max_steps=2
    )
    assert summary["step"] == 2
