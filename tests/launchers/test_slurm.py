import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.cluster.seats import SEAT
from hvdtrain.launchers.slurm import allocated_ranks, limit_seconds
from tests.launchers.bench import AWKWARD_NAME, HVDTRAIN, STEPS, newest_step, outcome, samples, summary
from tests.launchers.machines import Network, Slurm, require, wait_until


@pytest.fixture(scope="module")
def slurm():
    require("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "sshd", "ssh-keygen", "ss")
    with tempfile.TemporaryDirectory() as folder:
        network = Network(Path(folder))
        network.add_docker_bridges()
        yield Slurm(network, Path(folder))
        network.close()
        print(*(log.read_text() for log in Path(folder).glob("*.log")))  # pytest shows it if the last test failed


def submit(slurm, bench, *flags, train=()):
    """Returns the job's number and its log, once it has a checkpoint."""
    bench.slow_steps.touch()
    job = bench.launch("--slurm", "-np", "2", *flags, train=train, machine=slurm.machine)
    assert job.finish() == 0
    number = re.search(r"Submitted batch job (\d+)", job.output)[1]
    wait_until(lambda: newest_step(bench.run) or slurm.job(number)["JobState"] == "FAILED", "a checkpoint")
    return number, bench.folder / f"hvdtrain-{number}.out"


def settled_state(slurm, number):
    busy = ("CONFIGURING", "RUNNING", "SIGNALING", "COMPLETING", "REQUEUED")
    wait_until(lambda: slurm.job(number)["JobState"] not in busy, "the job to leave its nodes")
    return slurm.job(number)["JobState"]


@pytest.mark.ranks
@pytest.mark.slow
def test_a_job_near_its_time_limit_saves_is_requeued_and_ends_with_the_same_weights(slurm, bench, straight_run):
    comment = f"comment={AWKWARD_NAME}"
    number, log = submit(slurm, bench, "--nodes", "2", "--time", "60", "--sbatch", comment, train=["--clear_log"])
    assert slurm.job(number)["NodeList"] == "node-a,node-b"
    assert slurm.machine.run("squeue", "--noheader", "--format=%k").strip() == AWKWARD_NAME
    slurm.machine.run("scontrol", "update", f"JobId={number}", "TimeLimit=5")  # Slurm itself now sends the signal
    assert settled_state(slurm, number) == "PENDING"
    assert summary(bench.run)["status"] == "stopped"
    assert summary(bench.run)["step"] == newest_step(bench.run) < STEPS
    bench.slow_steps.unlink()
    # Skips most of Slurm's two-minute hold. A start within the same second would find its credential revoked.
    slurm.machine.run("scontrol", "update", f"JobId={number}", "TimeLimit=60", "StartTime=now+3")
    wait_until(lambda: slurm.job(number)["JobState"] != "PENDING", "the second start")
    assert settled_state(slurm, number) == "COMPLETED"
    assert outcome(bench.run) == outcome(straight_run)
    assert log.read_text().count("steps@0 ") == 1


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--nodes", "2", "--min_np", "1"]], ids=["srun", "min_np"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, bench, flags):
    number, _ = submit(slurm, bench, *flags)
    slurm.machine.run("scancel", number)
    assert settled_state(slurm, number) == "CANCELLED"
    assert summary(bench.run)["status"] == "stopped"


@pytest.mark.ranks
@pytest.mark.slow
def test_with_min_np_a_job_outlives_a_rank_and_a_node(slurm, bench, straight_run):
    number, log = submit(slurm, bench, "--nodes", "2", "--min_np", "1", "--restarts", "0")
    slurm.machine.own(bench.processes(SEAT))[0].kill()
    wait_until(lambda: "on 2 rank(s)." in log.read_text(), "the replacement")
    slurm.machine.run("scontrol", "update", "NodeName=node-b", "State=DOWN", "Reason=test")
    wait_until(lambda: log.read_text().count("on 1 rank(s).") == 2, "the job to go on without node-b")
    bench.slow_steps.unlink()
    state = settled_state(slurm, number)
    slurm.machine.shell("scontrol update NodeName=node-b State=RESUME || true")  # it may have returned by itself
    assert state == "COMPLETED", log.read_text()
    assert samples(bench.run) == samples(straight_run)
    assert log.read_text().count("Starting") == 1


@pytest.mark.ranks
@pytest.mark.long
def test_a_failed_step_is_restarted_and_the_stop_file_ends_the_job(slurm, bench):
    number, log = submit(slurm, bench, "--restarts", "1")
    bench.processes("PMIX_RANK")[0].kill()
    wait_until(lambda: "A restart follows" in log.read_text(), "the restart")
    before = newest_step(bench.run)
    wait_until(lambda: newest_step(bench.run) > before, "a new checkpoint")
    (bench.run / "STOP").touch()
    settled_state(slurm, number)
    assert (slurm.job(number)["ExitCode"], slurm.job(number)["Restarts"]) == ("75:0", "0")


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("outer", [["salloc", "-n", "2"], ["srun", "-n", "2", "--mpi=pmix"]], ids=["salloc", "srun"])
def test_inside_an_allocation_no_second_launcher_starts(slurm, bench, straight_run, outer):
    bench.slow_steps.touch()
    job = bench.start(*outer, *HVDTRAIN, "launch", "--", *bench.flags, machine=slurm.machine)
    job.wait_for_checkpoint(bench.run)
    assert "mpirun" not in slurm.machine.programs()
    bench.slow_steps.unlink()
    assert job.finish() == 0
    assert summary(bench.run)["world_size"] == 2
    assert outcome(bench.run) == outcome(straight_run)


@pytest.mark.ranks
@pytest.mark.slow
def test_tasks_that_would_train_alone_are_stopped(slurm, bench):
    job = bench.start("srun", "-n", "2", "--mpi=none", *HVDTRAIN, *bench.flags, machine=slurm.machine)
    assert job.finish() == 2
    assert "--mpi=pmix" in job.output


@pytest.mark.slow
def test_slurms_refusal_is_passed_on(slurm, bench):
    job = bench.launch("--slurm", "-np", "2", "--partition", "nowhere", machine=slurm.machine)
    assert job.finish() == 2
    assert "invalid partition" in job.output


@pytest.mark.parametrize(("model", "is_queued"), [("mine:net", True), ("mien:net", False), ("__main__:net", False)])
def test_only_a_model_that_the_ranks_will_find_is_queued(cli, monkeypatch, tmp_path, model, is_queued):
    (tmp_path / "mine.py").write_text("raise SystemExit('a login node imports no model')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hvdtrain.launchers.slurm.submit", lambda script: "7")
    said = cli("launch", "--slurm", "-np", 2, "--", "--model", model, "--device", "cpu", expect=0 if is_queued else 2)
    assert ("Submitted batch job 7" if is_queued else "there is no module") in said


def test_a_gpu_script_asks_for_a_task_a_gpu_and_a_warning_that_fits_its_limit(tmp_path):
    script = tmp_path / "job.sbatch"
    assert (
        main(["launch", "--slurm", "-np", "16", "--time", "8", "--script", str(script), "--", "--device", "gpu"]) == 0
    )
    directives = re.findall(r"^#SBATCH (.*)", script.read_text(), re.MULTILINE)
    assert {"--ntasks=16", "--gpus-per-task=1", "--signal=USR1@120", "--open-mode=append"} <= set(directives)
    subprocess.run(["bash", "-n", script], check=True)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("1:30", 90), ("2:00:05", 7205), ("1-2", 93600), ("1-2:3", 93780), ("1-0:0:4", 86404)],
)
def test_time_limits_are_read_as_slurm_reads_them(time, seconds):
    assert limit_seconds(time) == seconds


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"NTASKS": "6", "GPUS": "8"}, 6),
        ({"JOB_NUM_NODES": "3", "NTASKS_PER_NODE": "2", "GPUS_PER_NODE": "8"}, 6),
        ({"JOB_NUM_NODES": "2", "NTASKS_PER_NODE": "4", "NTASKS": "5"}, 5),
        ({"GPUS": "4", "NTASKS_PER_GPU": "2"}, 8),
        ({"JOB_NUM_NODES": "2", "GPUS_PER_NODE": "a100:2,v100:1"}, 6),
        ({"JOB_NUM_NODES": "2", "TASKS_PER_NODE": "64(x2)"}, 2),
        ({"JOB_NUM_NODES": "2", "GPUS_ON_NODE": "4"}, 8),
        ({"JOB_NUM_NODES": "2", "GPUS_PER_NODE": "v100:8"}, 16),
        ({"JOB_NUM_NODES": "3"}, 3),
    ],
)
def test_an_allocation_without_tasks_gets_one_for_each_gpu(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert allocated_ranks() == ranks
