"""Another rank takes over a run folder in a bucket, without waiting for the lease."""

from contextlib import closing

import pytest

from hvdtrain.cluster.seats import SEAT
from hvdtrain.runs.folder import RunFolder
from tests.jobs import checkpoint
from tests.launchers.bench import Bench
from tests.launchers.storm import STEPS_AN_EPOCH, set_pace, set_sleepy_job, steps_logged


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "suspend"])
def test_rank_0_is_lost_and_replaced(bucket, tmp_path, loss):
    with closing(Bench(tmp_path)) as bench:
        set_sleepy_job(bench, 16, 0.15)
        bench.environment["HVDTRAIN_LEASE_SECONDS"] = "600"
        job = bench.launch("-np", "2", "--min_np", "1", "--restarts", "0", train=["--log_dir", str(bucket)])
        job.wait_until(lambda: steps_logged(job) > 15, "a checkpoint")
        getattr(next(it for it in bench.processes(SEAT) if it.environ()["HOROVOD_RANK"] == "0"), loss)()
        job.wait_until(lambda: "on 2 rank(s)." in job.output, "the replacement")
        set_pace(bench, 0)
        assert job.finish() == 0
    steps = [it["step"] for it in RunFolder(bucket).read_metrics() if it["kind"] == "train"]
    assert steps == list(range(16 * STEPS_AN_EPOCH))
    assert checkpoint(bucket).state.step == len(steps)
    assert checkpoint(bucket, "best").state.is_best
    assert RunFolder(bucket).read_summary()["status"] == "done"
