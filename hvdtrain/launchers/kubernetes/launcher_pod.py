"""The program of an MPIJob's launcher pod, which waits for the workers and then runs `hvdtrain launch`.

The launcher pod is also the job's first host. Kubernetes starts a new launcher after any non-zero status, up to the
job's retry limit, so this program handles both kinds of clean stop itself. If the run stopped because a worker is being
replaced, it resumes without using up a retry. If the user stopped the run, the job ends.
"""

import argparse
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, EXIT_FAILED, EXIT_STOPPED, HvdtrainError, InputError
from hvdtrain.launchers import sshd
from hvdtrain.launchers.hosts import read_hostfile
from hvdtrain.launchers.kubernetes.manifest import OPERATOR_NEEDED
from hvdtrain.launchers.processes import Orders, Process, no_leftovers, wait_for
from hvdtrain.launchers.remote import Ssh, python_module
from hvdtrain.launchers.supervisor import STOP_SIGNALS
from hvdtrain.launchers.survey import MOST_CONNECTIONS, Refusal
from hvdtrain.terminal import say

HOSTFILE = Path("/etc/mpi/hostfile")
# The operator sets these for a plain mpirun. They would override our ssh options and our list of hosts.
_OPERATORS_SETTINGS = ("plm_rsh_args", "orte_default_hostfile", "orte_set_default_slots")
_RETRY_SECONDS = 2


def run(launch_flags: Sequence[str], host_wait: float) -> int:
    (first, slots), *others = read_hostfile(HOSTFILE).items()
    if not first.partition(".")[0].endswith("-launcher"):  # otherwise the job would skip its first worker
        raise InputError(f"{HOSTFILE}: does not begin with the launcher. {OPERATOR_NEEDED}")
    workers = [name for name, _ in others]
    hosts = ",".join(f"{name}:{slots}" for name in [socket.gethostname(), *workers])
    command = python_module("hvdtrain", "launch", "-H", hosts, "-p", str(sshd.PORT), *launch_flags)
    least = [int(flag.removeprefix("--min_np=")) for flag in launch_flags if flag.startswith("--min_np=")]
    spare = 1 + len(workers) - math.ceil(least[0] / (slots or 1)) if least else 0  # the workers that may be absent
    for setting in _OPERATORS_SETTINGS:
        os.environ.pop(f"OMPI_MCA_{setting}", None)
    with Orders().from_signals(stop=STOP_SIGNALS, abort=[]) as orders:
        while True:
            identities = _wait_for_workers(workers, spare, host_wait, orders)
            if orders.stop:
                return EXIT_STOPPED
            with no_leftovers():
                code = wait_for([Process(command)], orders)
            if code != EXIT_STOPPED or orders.stop:
                return EXIT_FAILED if code is None else code
            if _identities(workers) == identities:
                say("The run is saved and not finished. The MPIJob ends here, so that Kubernetes does not resume it.")
                return EXIT_DONE
            say("A worker is being replaced. The run is saved, and resumes once enough workers answer.")
            say("If its status stays Evicted, delete its pod: the operator replaces only a pod that is gone.")


def _wait_for_workers(workers: Sequence[str], spare: int, seconds: float, orders: Orders) -> list[str | Refusal]:
    deadline = time.monotonic() + seconds
    told = False
    while True:
        answers = _identities(workers)
        absent = [answer.reason for answer in answers if isinstance(answer, Refusal)]
        if len(absent) <= spare or orders.stop:
            return answers
        waiting = f"{len(absent)} of {len(workers)} worker(s), such as {absent[0]}"
        if time.monotonic() > deadline:
            raise HvdtrainError(
                f"after --host_wait {seconds:g} s there is no answer from {waiting}. "
                "`kubectl describe pod` says why a pod has not started. The operator replaces one whose status is "
                "Evicted only after `kubectl delete pod`."
            )
        if not told:
            say(f"Waiting up to {seconds:g} s for {waiting}")
        told = True
        time.sleep(_RETRY_SECONDS)


def _identities(workers: Sequence[str]) -> list[str | Refusal]:
    with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
        return list(pool.map(_identity, workers))


def _identity(worker: str) -> str | Refusal:
    command = ["ssh", "-T", *Ssh(sshd.PORT).options(), worker, f"cat {sshd.IDENTITY}"]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return Refusal(f"{worker} ({answer.stderr.strip()})") if answer.returncode else answer.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--host_wait", type=float, required=True)
    parser.add_argument("launch", nargs=argparse.REMAINDER, help="the word `launch`, and its flags")
    args = parser.parse_args()
    try:
        return run(args.launch[1:], args.host_wait)
    except HvdtrainError as error:
        say(f"{ERROR_PREFIX}{error}")
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
