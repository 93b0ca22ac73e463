"""The shipped tables at their full size, on the simulated GPU."""

import shutil

import pytest

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.strategy.loading import load_table, shipped_tables
from tests import jobs
from tests.jobs import Job, records, summary, train, write_pictures
from tests.simulated_gpu import build, horovod_build
from tests.simulated_gpu.test_runs import PROBE, QUICK

pytestmark = [pytest.mark.ranks, pytest.mark.long]


@pytest.fixture(autouse=True)
def _time_to_compile(monkeypatch):
    monkeypatch.setattr(jobs, "TIMEOUT", 1800)


def first_step_of(name, folder, card):
    """Takes one step, as the first of the table's ranks. Before it, every phase and the evaluation warm up."""
    table = load_table(name)
    if not table.synthetic:
        sizes = {int(it.data_dir) for it in (*table.phases, table.eval) if it.data_dir}
        a_step_a_phase = max(it.batch_size / min(it.epoch[1] - it.epoch[0], 1) for it in table.phases)
        counts = {"train": round(1.1 * (table.ranks or 1) * a_step_a_phase), "val": 600}
        prepare(write_pictures(folder / "source", counts), folder / "data", sorted(sizes))
    flags = ["--strategy", name, "--log_dir", folder / "run", "--max_steps", 1, "--data_dir", folder / "data"]
    job = Job(flags, env=build.environment(card) | QUICK, module=PROBE).finish()
    assert summary(folder / "run")["step"] == 1
    return job.output


@pytest.mark.parametrize("name", shipped_tables())
def test_every_table_warms_up_on_an_h100(name, tmp_path):
    output = first_step_of(name, tmp_path, "h100")
    assert "out of memory" not in output
    assert "slower form" not in output


def test_the_default_table_fits_a_16_gb_v100(tmp_path):
    assert "out of memory" not in first_step_of("imagenet-104min", tmp_path, "v100")


def test_horovodrun_takes_the_default_tables_phases_over_real_photos(photos, tmp_path):
    for number, folder in enumerate(sorted((photos / "val").iterdir())):
        split = "train" if number < 200 else "val"
        shutil.copytree(folder, tmp_path / "source" / split / f"class{number % 10}", dirs_exist_ok=True)
    prepare(tmp_path / "source", tmp_path / "data")
    table = load_table("imagenet-104min").to_json() | {"ranks": 2}
    for number, phase in enumerate(table["phases"]):
        phase.update(epoch=[number, number + 1], batch_size=25)
    env = horovod_build.environment() | QUICK
    job = train(table, tmp_path / "data", tmp_path / "run", ranks=2, launcher="horovodrun", env=env)
    sizes = [step["image_size"][0] for step in records(tmp_path / "run", "train")]
    assert sizes == [128] * 8 + [224] * 8 + [288] * 4
    assert "H100" in job.output and "fp16 with XLA" in job.output


def test_the_gpu_check_sees_through_a_gpu_that_computes_nothing():
    job = Job(["doctor", "--gpu_check"], env=horovod_build.environment() | QUICK).finish(1)
    for model in ("resnet50", "vit_s16"):
        assert f"{model}: the gradient of" in job.output
        assert f"{model}: it did not learn" in job.output
