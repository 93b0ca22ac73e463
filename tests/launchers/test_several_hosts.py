"""Two real hosts with their own sshd, and no shared run folder."""

import signal

import pytest

from hvdtrain import version
from tests.launchers.bench import HVDTRAIN, newest_step, outcome, samples, summary
from tests.launchers.machines import SSH_PORT, wait_until

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

PORT = ["-p", str(SSH_PORT)]
BOTH = ["-H", "node-a:1,node-b:1", *PORT]


@pytest.fixture
def runs(network, bench):
    """The run folder of each host."""
    return network.a.private_folder(bench.run), network.b.private_folder(bench.run)


@pytest.mark.parametrize("back_end", [[], ["--gloo"]], ids=["mpi", "gloo"])
def test_launch_stops_and_resumes_on_two_hosts(network, bench, runs, straight_run, back_end):
    network.add_docker_bridges()
    bench.slow_steps.touch()
    job = bench.launch(*BOTH, *back_end, machine=network.a)
    job.wait_for_checkpoint(runs[0])
    assert "python" in network.b.programs()
    job.signal(signal.SIGTERM)
    assert job.finish() == 75
    wait_until(lambda: sorted(network.b.programs()) == ["bash", "sshd"], "node-b to be idle")
    bench.slow_steps.unlink()
    assert bench.launch(*BOTH, *back_end, machine=network.a).finish() == 0
    assert outcome(runs[0]) == outcome(straight_run)
    assert list(runs[1].iterdir()) == []


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun", "--allow-run-as-root", "-H", "node-a,node-b", "--mca", "plm_rsh_args", f"-p {SSH_PORT}"],
        ["horovodrun", "-np", "2", "--network-interface", "eth0", "--disable-cache", *BOTH],
    ],
    ids=["mpirun", "horovodrun"],
)
def test_plain_launchers_train_on_two_hosts(network, bench, runs, straight_run, launcher):
    network.add_docker_bridges()
    assert bench.start(*launcher, *HVDTRAIN, *bench.flags, machine=network.a).finish() == 0
    assert outcome(runs[0]) == outcome(straight_run)


def test_the_host_that_is_left_finishes_the_job_in_its_own_folder(network, bench, runs, straight_run):
    bench.slow_steps.touch()
    job = bench.launch("-H", "node-b:1,node-a:1", *PORT, "--min_np", "1", "--restarts", "0", machine=network.a)
    job.wait_for_checkpoint(runs[0])
    network.b.kill()
    bench.slow_steps.unlink()
    assert job.finish() == 0
    assert "Going on at step" in job.output
    assert (summary(runs[0])["status"], summary(runs[0])["world_size"]) == ("done", 1)
    assert samples(runs[0]) == samples(straight_run)
    assert job.output.count("steps@0 ") == 1


def test_the_survivor_resumes_when_rank_0s_host_is_lost(network, bench, runs, straight_run):
    bench.slow_steps.touch()
    (bench.folder / "hosts").write_text("node-a slots=1\nnode-b slots=1\n")
    flags = ["--hostfile", "hosts", *PORT, "--min_np", "1"]
    bench.launch(*flags, machine=network.a).wait_for_checkpoint(runs[1])
    network.a.kill()
    bench.slow_steps.unlink()
    wait_until(lambda: "python" not in network.b.programs(), "the orphaned rank to end")
    job = bench.launch(*flags, machine=network.b)
    assert job.finish() == 0
    assert "steps@0 " not in job.output
    assert summary(runs[1])["status"] == "done"
    assert samples(runs[1]) == samples(straight_run)


def test_a_new_host_is_taken_in(network, bench, runs, straight_run):
    bench.slow_steps.touch()
    (listed := bench.folder / "listed").write_text("node-a:1\n")
    (script := bench.folder / "discover").write_text("#!/bin/sh\ncat listed\n")
    script.chmod(0o755)
    flags = ["--host_discovery_script", script, *PORT, "--min_np", "1", "--host_poll", "0.5", "--restarts", "0"]
    job = bench.launch(*flags, machine=network.a)
    job.wait_for_checkpoint(runs[0])
    listed.write_text("node-b:1\nnode-a:1\n")
    job.wait_until(lambda: "Resuming with 2 ranks on node-a:1,node-b:1" in job.output, "the move")
    bench.slow_steps.unlink()
    assert job.finish() == 0
    assert summary(runs[0])["world_size"] == 2
    assert samples(runs[0]) == samples(straight_run)
    assert newest_step(runs[1]) == newest_step(runs[0])


def test_an_unknown_host_key_is_refused(network, bench):
    network.known_hosts.write_text("")
    job = bench.launch(*BOTH, machine=network.a)
    assert job.finish() == 2
    assert "node-b: Host key verification failed" in job.output
    assert network.known_hosts.read_text() == ""


def test_a_host_without_the_table_is_named_before_any_rank_starts(network, bench):
    tables = bench.folder / "tables"
    bench.table.rename(network.a.private_folder(tables) / "table.json")
    job = bench.launch(*BOTH, train=["--strategy", "tables/table.json"], machine=network.a)
    assert job.finish() == 2
    assert "error: node-b: " in job.output
    assert "tables/table.json" in job.output


def test_a_missing_interface_is_named(network, bench):
    job = bench.launch(*BOTH, "--network_interface", "ib0", machine=network.a)
    assert job.finish() == 2
    assert "node-b: has no ib0. Give --network_interface one of lo, " in job.output


def test_doctor_spans_the_hosts(network, bench):
    job = bench.start(*HVDTRAIN, "doctor", *BOTH, "--device", "cpu", machine=network.a)
    assert job.finish() == 0
    assert "1     node-b  CPU" in job.output
    assert "MB/s" in job.output


def test_doctor_and_launch_name_a_version_that_differs(network, bench):
    network.b.replace_file(version.__file__, 'VERSION = "0.0.1"\n')
    for command, code in [(["doctor", *BOTH], 1), (["launch", *BOTH, "--", *bench.flags], 2)]:
        job = bench.start(*HVDTRAIN, *command, machine=network.a, PYTHONDONTWRITEBYTECODE="1")
        assert job.finish() == code
        assert "node-b: differs from node-a: hvdtrain 0.0.1 against" in job.output
