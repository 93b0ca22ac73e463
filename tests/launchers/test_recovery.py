"""Real ranks that are killed, cut off, evicted and replaced."""

import json
import signal
import time

import pytest

from hvdtrain.cluster.seats import SEAT
from tests.launchers.bench import HVDTRAIN, Bench, newest_step, summary
from tests.launchers.machines import require
from tests.launchers.storm import assert_same_run, set_pace, set_sleepy_job, steps_logged, weather, world_size

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

EPOCHS = 16


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("undisturbed"))
    set_sleepy_job(bench, EPOCHS, 0)
    assert bench.launch("-np", "1").finish() == 0
    return bench.run


def running(bench, *flags, train=()):
    set_sleepy_job(bench, EPOCHS, 0.15)
    job = bench.launch(*flags, train=train)
    job.wait_until(lambda: steps_logged(job) > 3, "the first steps")
    return job


def founder(bench, rank):
    return next(it for it in bench.processes(SEAT) if it.environ()["HOROVOD_RANK"] == str(rank))


@pytest.mark.xdist_group("hosts")
def test_a_short_storm_changes_nothing(tmp_path):
    require("ssh", "sshd", "ssh-keygen", "ss")
    counts, _, goodput = weather(tmp_path, ["kill", "partition", "kill", "leave and join", "freeze"], seed=3)
    assert counts["on rank 0"]
    assert 0 < goodput["steps_redone"] <= goodput["interruptions"]


@pytest.mark.xdist_group("recovery")
def test_rank_0_is_lost_in_a_save_and_replaced_and_another_rank_is_evicted(bench, undisturbed):
    bench.held_saves.touch()
    started = time.monotonic()
    job = running(bench, "-np", "3", "--min_np", "2", train=["--clear_log"])
    job.wait_until((bench.folder / "saving").exists, "a save")
    first, evicted = (founder(bench, rank) for rank in (0, 2))
    first.kill()
    bench.held_saves.unlink()
    job.wait_until(lambda: "on 3 rank(s)." in job.output, "the replacement")
    evicted.send_signal(signal.SIGTERM)
    job.wait_until(lambda: "has left the job" in job.output and world_size(bench.run) == 2, "the departure")
    set_pace(bench, 0)
    assert job.finish() == 0
    assert_same_run(bench.run, undisturbed)
    goodput = summary(bench.run)["goodput"]
    assert goodput["interruptions"] == 1 >= goodput["steps_redone"]
    assert sum(goodput["parts"].values()) == pytest.approx(goodput["seconds"])
    assert 0 < goodput["seconds_lost"] < goodput["seconds"] < time.monotonic() - started
    assert bench.processes() == []


@pytest.mark.xdist_group("recovery")
@pytest.mark.parametrize("flags", [[], ["--min_np", "2", "--restarts", "0"]], ids=["without min_np", "below min_np"])
def test_the_survivor_saves_before_the_job_ends(bench, undisturbed, flags):
    job = running(bench, "-np", "2", *flags, train=["--save_checkpoints_steps", "1000"])
    founder(bench, 0).kill()
    assert job.finish() == 1
    assert job.output.count("died without a message") == 1
    assert summary(bench.run)["status"] == "failed"
    assert newest_step(bench.run) >= steps_logged(job) - 1 > 2
    set_pace(bench, 0)
    assert bench.launch("-np", "1").finish() == 0
    assert_same_run(bench.run, undisturbed)
    assert summary(bench.run)["goodput"]["interruptions"] == 1


def test_a_slow_rank_is_named(bench):
    set_sleepy_job(bench, 1, 0.02, slices=2)
    slowed = 'if [ "$OMPI_COMM_WORLD_RANK" = 1 ]; then export HVDTRAIN_TEST_BRAKES="$PWD/slow"; fi; exec "$@"'
    (bench.folder / "slow").mkdir()
    (bench.folder / "slow" / "seconds-a-sample").write_text("0.03")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    job = bench.start(*mpirun, "sh", "-c", slowed, "sh", *HVDTRAIN, *bench.flags)
    assert job.finish() == 0
    assert json.dumps(summary(bench.run)["slow_rank"]).startswith('{"rank": 1, "host": ')
    assert "Rank 1 on " in job.output
