import json
import signal
import time
from contextlib import ExitStack

import pytest

from hvdtrain.launchers import checkup
from hvdtrain.locations import launch_dir
from tests.launchers.bench import HVDTRAIN, STEPS, Bench, newest_step, outcome, summary
from tests.launchers.machines import require, wait_until

pytestmark = [pytest.mark.ranks, pytest.mark.slow]


def test_each_stop_signal_waits_for_a_save_of_30_seconds(tmp_path_factory):
    cases = [(signal.SIGTERM, []), (signal.SIGINT, []), (signal.SIGUSR1, []), (signal.SIGTERM, ["--mpi"])]
    with ExitStack() as cleanup:
        running = []
        for number, flags in cases:  # side by side, so that the 30 seconds pass only once
            bench = Bench(tmp_path_factory.mktemp("stop"))
            cleanup.callback(bench.close)
            bench.slow_steps.touch()
            bench.held_saves.touch()
            job = bench.launch("-np", "2", *flags, train=["--save_checkpoints_steps", "1000", "--display_every", "1"])
            job.wait_until(lambda job=job: "steps@3 " in job.output, "step 3")
            job.signal(number)
            job.wait_until((bench.folder / "saving").exists, "the save")
            running.append((bench, job))
        time.sleep(30)
        for bench, job in running:
            bench.held_saves.unlink()
            assert job.finish() == 75
            assert summary(bench.run)["status"] == "stopped"
            assert 3 < summary(bench.run)["step"] == newest_step(bench.run) < STEPS
            assert bench.processes() == []
            assert "non-zero" not in job.output


def test_a_killed_rank_is_restarted_without_clearing_the_run(bench, straight_run):
    bench.slow_steps.touch()
    job = bench.launch("-np", "2", "--restarts", "1", train=["--clear_log"])
    job.wait_for_checkpoint(bench.run)
    bench.ranks()[-1].kill()
    bench.slow_steps.unlink()
    assert job.finish() == 0
    assert "Restart 1 of 1" in job.output
    assert job.output.count("steps@0 ") == 1
    assert outcome(bench.run) == outcome(straight_run)


def test_bad_input_that_only_the_ranks_find_is_not_retried(bench):
    bench.run.mkdir()
    (bench.run / "metrics.jsonl").write_text("somebody else's\n")
    job = bench.launch("-np", "2", "--restarts", "3")
    assert job.finish() == 2
    assert job.output.count("hvdtrain did not write") == 1
    assert "Restart" not in job.output


def test_missing_data_starts_no_rank(bench):
    job = bench.launch("-np", "2", train=["--strategy", "demo", "--data_dir", "nowhere"])
    assert job.finish() == 2
    assert "nowhere" in job.output
    assert "Starting" not in job.output


def test_a_job_that_outlasts_its_grace_is_killed(bench):
    bench.slow_steps.touch()
    job = bench.launch("-np", "2", "--grace", "1")
    job.wait_for_checkpoint(bench.run)
    bench.ranks()[-1].suspend()
    job.signal(signal.SIGTERM)
    assert job.finish() == 1
    assert "had not stopped after --grace 1 s" in job.output
    assert bench.processes() == []


@pytest.mark.parametrize("flags", [["--mpi"], []], ids=["mpi", "gloo"])
def test_the_ranks_do_not_outlive_a_killed_launcher(bench, flags):
    bench.held_saves.touch()  # so that the job cannot end by finishing
    job = bench.launch("-np", "2", *flags)
    job.wait_until(lambda: len(bench.ranks()) == 2, "two ranks")
    job.signal(signal.SIGKILL)
    wait_until(lambda: not bench.processes(), "the ranks to end")


def test_docker_stop_saves_with_the_entry_point_as_pid_1(bench):
    require()
    bench.slow_steps.touch()
    small_shm = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    container = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", small_shm, "sh"]
    job = bench.start(*container, launch_dir() / "entrypoint.sh", "launch", "-np", "2", "--", *bench.flags)
    job.wait_for_checkpoint(bench.run)
    job.signal(signal.SIGTERM)
    assert job.finish() == 75
    assert summary(bench.run)["step"] == newest_step(bench.run)
    assert "only 64 MiB" in job.output
    assert "--shm-size" in job.output


def test_doctor_adds_up_on_two_ranks_and_notices_one_core(bench):
    job = bench.start(
        "sh",
        "-c",
        'taskset -c "$(cut -d" " -f39 /proc/self/stat)" "$@" >report',
        "sh",
        *HVDTRAIN,
        "doctor",
        "--json",
        "--device",
        "cpu",
    )
    assert job.finish() == 0
    report = json.loads((bench.folder / "report").read_text())
    assert [(rank["rank"], rank["cores"], rank["sums_are_right"]) for rank in report["ranks"]] == [
        (0, 1, True),
        (1, 1, True),
    ]
    assert report["allreduce"]["bytes_per_second"] > 0
    assert any("bound to one core" in warning for warning in report["warnings"])


@pytest.mark.slow
def test_the_gpu_check_passes_where_the_arithmetic_is_right(bench):
    job = bench.start("sh", "-c", '"$@" >report', "sh", *HVDTRAIN, "doctor", "--gpu_check", "--json", "--device", "cpu")
    assert job.finish() == 0
    trials = json.loads((bench.folder / "report").read_text())["training"]
    assert [trial["model"] for trial in trials] == ["resnet8", "vit_s16"]
    assert all(0 < rank["gradient_error"] < 0.1 for trial in trials for rank in trial["ranks"])


@pytest.mark.parametrize(
    ("of_rank", "of_trial", "message"),
    [
        ({"gradient_error": 0.9}, {}, "the gradient of head is not the CPU's on rank 2 on b"),
        ({"gradient_error": None}, {}, "the gradient of head is not the CPU's on rank 2 on b"),
        ({"weights_sha256": "other"}, {}, "the weights of rank 2 on b differ"),
        ({}, {"last_loss": 7.0}, "it did not learn"),
        ({}, {"last_loss": None}, "it did not learn"),
    ],
)
def test_the_gpu_check_names_the_rank_that_is_wrong(of_rank, of_trial, message):
    sound = {"host": "a", "gradient_error": 0.05, "worst_tensor": "head", "weights_sha256": "usual"}
    trial = {
        "model": "m",
        "first_loss": 6.9,
        "last_loss": 0.5,
        "ranks": [sound, sound, sound | {"host": "b"} | of_rank],
    }
    (problem,) = checkup.training_problems(trial | of_trial)
    assert message in problem


def test_doctor_names_the_fix_for_what_only_gpu_machines_show():
    rank = {
        "rank": 0,
        "host": "a",
        "device": "V100",
        "cores": 8,
        "machine_cores": 8,
        "nccl": True,
        "sums_are_right": True,
    }
    healthy = {"ranks": [rank, rank], "allreduce": {"bytes_per_second": 9e9}}
    assert [*checkup.rank_problems(healthy), *checkup.rank_warnings(healthy)] == []
    odd = rank | {"rank": 1, "host": "b", "device": "T4", "nccl": False, "sums_are_right": False}
    ailing = {"ranks": [rank, odd], "allreduce": {"bytes_per_second": 1e8}}
    findings = "\n".join([*checkup.rank_problems(ailing), *checkup.rank_warnings(ailing)])
    for fix in ("wrong sum on rank 1", "b: Horovod has no NCCL", "(T4, V100)", "--network_interface"):
        assert fix in findings
