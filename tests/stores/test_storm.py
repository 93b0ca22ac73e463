"""Two hosts train from a bucket into a bucket, and are killed at random moments, each time with their disks wiped."""

import json
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import jobs
from tests.launchers.bench import HVDTRAIN, Bench, summary
from tests.launchers.machines import SSH_PORT, Network, require, wait_until
from tests.stores.servers import KEYS, SERVERS


def table(epochs):
    sizes = [(12, "16"), (16, "24")]
    phases = [
        {"epoch": [epochs * half, epochs * (half + 1)], "image_size": size, "data_dir": folder}
        for half, (size, folder) in enumerate(sizes)
    ]
    settings = {"every_phase": {"lr": 0.02, "batch_size": 5}, "eval": {"batch_size": 16, "every_epochs": 4}}
    return jobs.small_table(ranks=2, phases=phases, **settings)


@pytest.fixture
def network(tmp_path):
    """With a bench, whose processes end before the hosts do."""
    require("ssh", "sshd", "ssh-keygen", "ss")
    with ExitStack() as stack:
        stack.callback((network := Network(Path(stack.enter_context(tempfile.TemporaryDirectory())))).close)
        stack.callback((bench := Bench(tmp_path)).close)
        yield network, bench


@pytest.mark.long
@pytest.mark.parametrize(("kind", "kills", "outage"), [("s3", 1, 3), *((kind, 20, 60) for kind in SERVERS)])
def test_the_hash_is_that_of_a_local_run(network, tmp_path, kind, kills, outage):
    (network, bench) = network
    chance = random.Random(0)
    (tmp_path / "store").mkdir()
    server = SERVERS[kind](tmp_path / "store", *network.plug_in_server())
    disks = [machine.private_folder(tmp_path / "disk") for machine in (network.a, network.b)]
    bench.table.write_text(json.dumps(table(epochs=2 + 2 * kills)))
    bench.environment = server.environment() | {
        "PATH": bench.environment["PATH"],
        "PYTHONPATH": f"{bench.environment['PYTHONPATH']}:{jobs.ROOT}",
        "HVDTRAIN_TEST_BRAKES": str(bench.folder),
        "HVDTRAIN_CACHE": str(tmp_path / "disk"),
        "HVDTRAIN_LEASE_SECONDS": "3",
    }
    data = f"{server.root}/data"
    run = f"{server.root}/run"

    def command(*words):
        there = network.a.command([*HVDTRAIN, *map(str, words)])
        return subprocess.run(there, env=bench.environment, stdout=subprocess.PIPE, check=True, timeout=240).stdout

    def start(data_dir=data, log_dir=run):
        for entry in (entry for disk in disks for entry in disk.iterdir()):
            shutil.rmtree(entry)
        where = ["-H", "node-a:1,node-b:1", "-p", str(SSH_PORT), *(f"-x{name}" for name in KEYS)]
        flags = ["--data_dir", str(data_dir), "--log_dir", str(log_dir), "--display_every", "1"]
        return bench.launch(*where, train=[*flags, "--save_checkpoints_steps", "2"], machine=network.a)

    server.start()
    for place in (tmp_path / "data", data):
        command("prepare", jobs.write_pictures(tmp_path / "source", {"train": 150, "val": 20}), place, "--sizes=16,24")
    assert start(tmp_path / "data", bench.run).finish() == 0

    bench.slow_steps.touch()
    for _ in range(kills):
        job = start()
        if chance.random() < 0.2:
            time.sleep(chance.uniform(1, 8))  # while it starts, fetches or takes the lease
        else:
            job.wait_until(lambda: "Log @train" in job.output, "a step")  # noqa: B023
            time.sleep(chance.uniform(0, 3))
        assert job.process.poll() is None
        bench.kill_all()
        wait_until(lambda: not bench.processes(), "the job's end")

    job = start()
    job.wait_until(lambda: "Log @train" in job.output, "a step")
    server.begin_outage()
    before = job.output.count("Log @train")
    time.sleep(outage)
    job.wait_until(lambda: job.output.count("Log @train") > before + outage, "steps during the outage")
    server.end_outage()
    bench.slow_steps.unlink()
    assert job.finish() == 0

    assert kills < 2 or "Resuming from the checkpoint" in job.output
    status = json.loads(command("status", run, "--json"))
    local = summary(bench.run)
    assert (status["status"], status["weights_sha256"]) == ("done", local["weights_sha256"])
    assert command("eval", run, "--json") == command("eval", bench.run, "--json")
