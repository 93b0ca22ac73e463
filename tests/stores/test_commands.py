"""Every command with its data or its run in a bucket."""

import json
import shutil
import threading

import pytest

import hvdtrain
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.locations import cache_dir
from hvdtrain.runs.checkpoint import CHECKSUMS
from hvdtrain.tuning.survey import survey_data
from tests import jobs

TABLE = jobs.small_table(ranks=2, every_phase={}, eval={"batch_size": 16, "every_epochs": 0, "data_dir": "24"})
TABLE["phases"] = [
    {"epoch": [0, 1], "lr": 0.05, "batch_size": 5, "image_size": 12, "data_dir": "16"},
    {"epoch": [1, 2], "lr": 0.05, "batch_size": 5, "image_size": 16, "data_dir": "24"},
]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    root = tmp_path_factory.mktemp("local")
    prepare(jobs.write_pictures(root / "source", {"train": 100, "val": 20}), root / "data", [16, 24])
    hvdtrain.train(TABLE, data_dir=root / "data", log_dir=root / "run")
    return root


@pytest.fixture
def data(local, bucket):
    hvdtrain.prepare(local / "source", str(bucket / "data"), sizes=[16, 24])
    return bucket / "data"


def wipe_disk():
    shutil.rmtree(cache_dir())


def test_prepare_writes_the_same_bytes_and_finishes_a_broken_upload(local, bucket, proxy, cli):
    words = ["prepare", local / "source", bucket / "data", "--sizes", "16,24"]
    proxy.meddle = lambda request: "refuse" if request.uploads("/24/train-") else None
    assert "AccessDenied" in cli(*words, expect=2)
    proxy.meddle = lambda request: None
    assert "is not fully prepared" in cli("inspect", bucket / "data/24", expect=2)
    cli(*words)
    files = {
        path.relative_to(local / "data").as_posix(): path for path in (local / "data").rglob("*") if path.is_file()
    }
    stored = {name: (bucket / "data" / name).read_bytes() for name in (bucket / "data").objects() if name[0] != "."}
    assert stored == {name: path.read_bytes() for name, path in files.items() if name[0] != "."}
    assert cli("inspect", bucket / "data", "--verify", "--json") != ""
    assert "other settings" in cli(*words[:-1], "20", expect=2)


def test_a_run_moves_to_an_empty_disk_and_every_command_reads_it(local, data, bucket, cli, tmp_path):
    run = bucket / "run"
    hvdtrain.train(TABLE, data_dir=str(data), log_dir=str(run), max_steps=12, save_checkpoints_steps=4)
    wipe_disk()
    (run / "checkpoints/step-00000012" / CHECKSUMS).delete()  # as if its upload had been cut short
    hvdtrain.train(TABLE, data_dir=str(data), log_dir=str(run), save_checkpoints_steps=4, keep_checkpoints=2)
    wipe_disk()

    status = json.loads(cli("status", run, "--json"))
    wanted = jobs.summary(local / "run")
    assert (status["status"], status["weights_sha256"]) == ("done", wanted["weights_sha256"])
    assert {name.split("/")[1] for name in run.objects() if name.startswith("checkpoints/")} == {
        "step-00000016",
        "step-00000020",
    }
    assert json.loads(cli("eval", run, "--json", "--details", bucket / "details"))["top1"] == wanted["eval"]["top1"]
    assert (bucket / "details/classes.csv").is_file()
    picture = next((local / "source").rglob("*.png"))
    assert cli("predict", run, picture, "--json") == cli("predict", local / "run", picture, "--json")
    cli("report", run, "--out", tmp_path / "report.html")
    assert "class3" in (tmp_path / "report.html").read_text()
    cli("report", run)
    assert (run / "report.html").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "file"), [("savedmodel", "1/saved_model.pb"), ("onnx", "model.onnx")])
def test_an_export_goes_into_a_bucket(local, bucket, cli, kind, file):
    cli("export", local / "run", bucket / "export", "--format", kind)
    assert (bucket / "export" / file).stat().st_size > 1000


def test_the_first_phase_starts_while_the_later_size_is_held_back(local, data, proxy, tmp_path):
    has_trained = threading.Event()
    held = []

    def hold(request):
        if "24/train-" in request.path.replace("%2F", "/"):
            held.append(has_trained.wait(jobs.TIMEOUT))

    def note(record):
        has_trained.set()

    proxy.meddle = hold
    summary = hvdtrain.train(TABLE, data_dir=str(data), log_dir=tmp_path / "run", callback=note)
    assert held and all(held)
    assert summary["weights_sha256"] == jobs.summary(local / "run")["weights_sha256"]


def test_tune_sees_the_same_set_as_on_a_disk(local, data):
    assert survey_data(data, None) == survey_data(local / "data", None)


def test_a_damaged_shard_is_named_and_not_kept(data, tmp_path):
    (shard, *_) = sorted(data.joinpath("16").glob("train-*"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(bytes(content))
    with pytest.raises(hvdtrain.InputError, match=rf"data/16/{shard.name}, offset \d+: .*damaged"):
        hvdtrain.train(TABLE, data_dir=str(data), log_dir=tmp_path / "run")
    assert not any(cache_dir().rglob(shard.name))


def test_a_folder_of_others_is_left_alone(local, bucket):
    (bucket / "run/summary.json").write_bytes(b"mine")
    with pytest.raises(hvdtrain.InputError, match=r"summary\.json"):
        hvdtrain.train(TABLE, data_dir=local / "data", log_dir=str(bucket / "run"))
    assert [*bucket.objects()] == ["run/summary.json"]


@pytest.mark.slow
def test_a_second_job_is_kept_out_and_a_stop_object_stops_the_first(local, bucket, cli, tmp_path):
    run = bucket / "run"
    table = jobs.write_table(tmp_path, TABLE)
    first = jobs.start(table, local / "data", run, "--num_epochs", 2000, faults=[{"do": "jitter"}])
    try:
        first.wait_for("steps@3")
        second = jobs.start(table, local / "data", run, env={"HVDTRAIN_CACHE": str(tmp_path / "another disk")})
        assert "another job" in second.finish(2).output
        assert json.loads(cli("status", run, "--json"))["status"] == "running"
        (run / "STOP").write_bytes(b"")
        first.finish(75)
    finally:
        first.kill()
    status = json.loads(cli("status", run, "--json"))
    assert (status["status"], status["checkpoint_step"]) == ("stopped", status["step"])
