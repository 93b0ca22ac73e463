"""Four ranks on four hosts under random kills, freezes, partitions, departures and joins.

`python -m tests.launchers.storm 100` runs that many, as root, and compares the run with an undisturbed one.
"""

import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil

from hvdtrain.cluster.seats import SEAT, SILENCE_SECONDS
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.liveness import read_heartbeat
from tests.jobs import checkpoint
from tests.launchers.bench import Bench, samples, summary
from tests.launchers.machines import SSH_PORT, Network, wait_until

RANKS = 4
BATCH = 12
STEPS_AN_EPOCH = 25
KINDS = ["kill", "kill", "kill", "freeze", "partition", "leave and join"]


def set_sleepy_job(bench, epochs, step_seconds, slices=RANKS):
    """`step_seconds` is the time of a step with one slice on each rank."""
    table = {
        "ranks": slices,
        "model": "sleepy:model",
        "synthetic": {"features": 8, "train": STEPS_AN_EPOCH * slices * BATCH, "validation": 50},
        "phases": [{"epoch": [0, epochs], "lr": [0.02, 0], "batch_size": BATCH, "dropout": 0.2}],
    }
    bench.table.write_text(json.dumps(table))
    bench.flags += ["--display_every", "1"]
    set_pace(bench, step_seconds)


def set_pace(bench, step_seconds):
    (bench.folder / "seconds-a-sample").write_text(str(step_seconds / BATCH))


def world_size(run):
    return RunFolder(run).read_summary().get("world_size", 0)


def steps_logged(job):
    return job.output.count("Log @train")


def assert_same_run(run, undisturbed):
    assert summary(run)["status"] == "done"
    assert samples(run) == samples(undisturbed)
    ours, theirs = ([(it["kind"], it["step"]) for it in RunFolder(it).read_metrics()] for it in (run, undisturbed))
    assert ours == theirs
    ours, theirs = (checkpoint(it).group("model") for it in (run, undisturbed))
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, atol=1e-4, err_msg=name)
    assert checkpoint(run, "best").state.is_best
    return max(np.abs(ours[name] - tensor).max() for name, tensor in theirs.items())


class Storm:
    """A job whose launcher is on a host of its own, and the faults that can befall its other hosts."""

    def __init__(self, bench, network, train=()):
        self.bench = bench
        self.network = network
        launcher, *self.hosts = network.hosts
        self._list(self.hosts)
        flags = ["--hostfile", "hosts", "-p", str(SSH_PORT), "--min_np", "1", "--host_poll", "2", "--restarts", "0"]
        self.job = bench.launch(*flags, train=train, machine=launcher)
        self._undoing = []
        self._struck = set()

    def settle(self, ranks=RANKS):
        """Waits until that many ranks are taking steps."""
        for _ in range(2):
            wanted = steps_logged(self.job) + 2
            self.job.wait_until(lambda it=wanted: steps_logged(self.job) >= it, "more steps")
            self.job.wait_until(lambda: world_size(self.bench.run) >= ranks, f"{ranks} ranks")

    def host_of_rank_0(self):
        name = (read_heartbeat(self.bench.run) or {}).get("host")
        return next((it for it in self.hosts if it.name == name), self.hosts[0])

    def kill(self, host):
        for rank in host.own(self.bench.processes(SEAT)):
            with suppress(psutil.Error):
                rank.kill()

    def freeze(self, host, seconds):
        """Freezes the host's agent too, so that nothing kills the rank, and it wakes up as the rank that it was."""
        frozen = host.own(self.bench.processes())
        _each(psutil.Process.suspend, frozen)
        self._later(host, seconds, lambda: _each(psutil.Process.resume, frozen))

    def partition(self, host, seconds):
        self.network.unplug(host)
        self._later(host, seconds, lambda: self.network.plug_in(host))

    def leave_and_join(self, host):
        self._list([it for it in self.hosts if it is not host])
        self.job.wait_until(lambda: not host.own(self.bench.processes(SEAT)), "the rank to leave")
        self._list(self.hosts)

    def strike(self, kinds, rolls):
        """Returns how often each fault struck, and how often it struck rank 0."""
        counts = Counter()
        for kind in kinds:
            self.settle(RANKS - 1)
            is_whole = world_size(self.bench.run) == RANKS
            spared = [it for it in self.hosts if it not in self._struck]
            first = self.host_of_rank_0()
            host = first if first in spared and rolls.random() < 0.3 else rolls.choice(spared)
            counts.update([kind, *(["on rank 0"] if host is first else [])])
            # Half of the outages are too short to lose the rank.
            seconds = rolls.uniform(1, 2 * SILENCE_SECONDS - 1)
            print(f"{time.strftime('%X')} {kind} {host.name} {seconds:.0f}", flush=True)
            time.sleep(rolls.uniform(0, 0.3))
            if kind == "kill":
                self.kill(host)
                if is_whole and rolls.random() < 0.6:
                    time.sleep(rolls.uniform(0, 0.4))
                    self.kill(rolls.choice([it for it in spared if it is not host]))
                    counts["second kill in a recovery"] += 1
            elif kind == "leave and join":
                self.leave_and_join(host)
            else:
                getattr(self, kind)(host, seconds)
        return counts

    def finish(self):
        for timer in self._undoing:
            timer.join()
        set_pace(self.bench, 0)
        while self.job.process.poll() is None:  # a long storm leaves more steps than one wait allows
            wanted = steps_logged(self.job) + 200
            wait_until(lambda it=wanted: steps_logged(self.job) >= it or self.job.process.poll() is not None, "the end")
        assert self.job.finish() == 0

    def _list(self, hosts):
        (partial := self.bench.folder / "hosts.new").write_text("".join(f"{it.name}:1\n" for it in hosts))
        partial.replace(self.bench.folder / "hosts")

    def _later(self, host, seconds, undo):
        self._struck.add(host)
        self._undoing.append(timer := threading.Timer(seconds, lambda: (undo(), self._struck.discard(host))))
        timer.start()


def _each(act, processes):
    for process in processes:
        with suppress(psutil.Error):
            act(process)


def weather(folder, kinds, seed):
    """Returns the counts of the faults, and the largest difference from the undisturbed weights."""
    (folder / "calm").mkdir()
    with closing(Bench(folder / "calm")) as calm, closing(Bench(folder)) as bench:
        for it, step_seconds in ((calm, 0), (bench, 0.25)):
            set_sleepy_job(it, 4 + 2 * len(kinds), step_seconds)
        assert calm.launch("-np", "1").finish() == 0
        with closing(Network(folder, 1 + RANKS)) as network:
            storm = Storm(bench, network)
            counts = storm.strike(kinds, random.Random(seed))
            storm.finish()
        assert storm.job.output.count("Starting") == 1
        difference = assert_same_run(bench.run, calm.run)
        calm.is_quiet = bench.is_quiet = True
        return counts, difference, summary(bench.run)["goodput"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*weather(Path(scratch), random.Random(0).choices(KINDS, k=int(sys.argv[1])), seed=1), sep="\n")
