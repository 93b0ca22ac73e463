"""Rank 0's meetings with up to thousands of ranks. It is a process of its own, and the others are threads of a second.

All run the trainer's own code, the watchdog's TCP connections included. Only MPI is replaced: by a pipe, over which
rank 0 gets a pickle from each rank, as it does from mpi4py.

python -m tests.cluster.stand_ins 128 1024      prints what each meeting costs rank 0
"""

import argparse
import json
import multiprocessing
import pickle
import resource
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager, nullcontext

import numpy as np

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.devices import Device, refuse_shared_gpus
from hvdtrain.cluster.monitor import Patience
from hvdtrain.cluster.watchdog import Watchdog
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.job import Job
from hvdtrain.runs.options import TrainOptions
from hvdtrain.strategy.loading import load_table
from hvdtrain.strategy.plan import Plan
from hvdtrain.tasks.evaluation import gather_results
from hvdtrain.training.agreement import check_ranks_agree
from hvdtrain.training.checkpointing import Saver, newest_checkpoint

USUAL_FILE_LIMIT = 1024
RANKS_A_HOST = 8
IMAGES = 50_000
WATCHED_SECONDS = 3


class FirstRank:
    def __init__(self, pipe):
        self._pipe = pipe

    def allgather(self, value):
        self._pipe.send(own := pickle.dumps(value))
        return [pickle.loads(it) for it in [own, *self._pipe.recv()]]

    def broadcast(self, value, root):
        self._pipe.send(pickle.dumps(value))
        self._pipe.recv()
        return value


class Others:
    def __init__(self, pipe, size):
        self._pipe = pipe
        self._given = [None] * (size - 1)
        self._gathered = None
        self._meeting = threading.Barrier(size - 1, self._exchange)
        self._leaving = threading.Barrier(size - 1)
        self.own = threading.local()

    def allgather(self, value, is_sent=True):
        self._given[self.own.rank - 1] = pickle.dumps(value) if is_sent else None
        self._meeting.wait()
        gathered = self._gathered
        self._leaving.wait()
        return gathered

    def broadcast(self, value, root):
        return self.allgather(None, is_sent=False)[0]

    def _exchange(self):
        given = list(filter(None, self._given))
        self._gathered = [pickle.loads(it) for it in [self._pipe.recv(), *given]]
        self._pipe.send(given)


def meet(messages, rank, size, job, fault=None, measuring=lambda name: nullcontext()):
    """`fault` befalls the last rank."""
    fault = fault if rank == size - 1 else None
    local_rank = rank % RANKS_A_HOST
    # On loopback, so that nothing listens or dials anywhere else.
    cluster = Cluster(Device(False, 1), rank, size, local_rank, size, messages, host=f"host-{rank // RANKS_A_HOST}")
    with measuring("start-up"):
        refuse_shared_gpus(cluster.allgather((cluster.host, f"GPU-{local_rank}")))
        watchdog = Watchdog(cluster, Patience()).__enter__()
        newest_checkpoint(cluster, None)
    try:
        with measuring("agreement"):
            check_ranks_agree(cluster, job, TrainOptions(max_steps=1 if fault == "flag" else None))
        with measuring("checkpoint"):
            weights = {"model/w": np.full(8, fault == "weights", np.float32)}
            Saver(cluster).save(RunState(0, {}, {}, {}, 1, []), weights, "")
        own = np.arange(rank, IMAGES, size)
        with measuring("evaluation"):
            results = gather_results(cluster, [(own, own % 1000, np.zeros((len(own), 4), np.float32))])
        assert np.array_equal(results[:, 0], np.arange(IMAGES))
        del results
        cluster.allgather(None)
        if fault == "death":
            watchdog._hub.socket.close()
        with measuring("watchdog, a second"):
            time.sleep(WATCHED_SECONDS)
    except Exception as error:
        if rank > 0:
            threading.Event().wait()  # its watchdog ends the process, once rank 0 has spoken
        watchdog.__exit__(type(error), error, None)
    watchdog.__exit__(None, None, None)


def imagenet_job():
    return Job(Plan(load_table("imagenet-a3-progressive"), 1_281_167), {})


def run_others(pipe, size, fault):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sys.setswitchinterval(1)  # or a thousand threads would wake every 5 ms to ask for the interpreter
    messages = Others(pipe, size)
    job = imagenet_job()

    def stand_in(rank):
        messages.own.rank = rank
        meet(messages, rank, size, job, fault)

    pipe.send("ready")
    threads = [threading.Thread(target=stand_in, args=[rank]) for rank in range(1, size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def run_first(size, fault):
    context = multiprocessing.get_context("spawn")
    costs = {}
    ours, theirs = context.Pipe()
    (others := context.Process(target=run_others, args=[theirs, size, fault])).start()
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_FILE_LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    job = imagenet_job()
    ours.recv()

    @contextmanager
    def measuring(name):
        is_watchdog = name.startswith("watchdog")
        # The watchdog's thread runs on while the stand-ins arrive one by one, and is no cost of the meeting.
        clock = time.process_time if is_watchdog else time.thread_time
        tracemalloc.start()
        started = clock()
        yield
        seconds = (clock() - started) / (WATCHED_SECONDS if is_watchdog else 1)
        costs[name] = {"cpu_ms": round(1000 * seconds, 1), "peak_kb": tracemalloc.get_traced_memory()[1] // 1000}
        tracemalloc.stop()

    meet(FirstRank(ours), 0, size, job, measuring=measuring)
    others.join()
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="+")
    parser.add_argument("--fault", choices=["flag", "weights", "death"])
    args = parser.parse_args()
    for ranks in args.ranks:
        print(json.dumps({"ranks": ranks} | run_first(ranks, args.fault)), flush=True)
