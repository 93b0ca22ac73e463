"""Starts and ends one host's ranks at the coordinator's request, and reports their exits.

Its first line of standard input says where the coordinator is. The end of the input kills the ranks, so that they never
outlive the connection to the launcher.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from hvdtrain.cluster.links import Link, dial
from hvdtrain.cluster.seats import BEAT_SECONDS, ORPHAN_SECONDS
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, HvdtrainError
from hvdtrain.launchers.gloo_host import gloo_variables
from hvdtrain.launchers.processes import POLL_SECONDS, Process, exit_code_of, handling, no_leftovers
from hvdtrain.terminal import say


class _Agent:
    def __init__(self, link: Link, program: list[str], variables: dict[str, str]) -> None:
        self._link = link
        self._program = program
        self._variables = variables
        self._ranks: dict[str, Process] = {}

    def run(self) -> None:
        next_beat = 0.0
        unanswered = 0
        while unanswered * BEAT_SECONDS < ORPHAN_SECONDS:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                unanswered += 1
                self._link.send(beat=True)
            readable, _, _ = select.select([self._link.socket, sys.stdin], [], [], POLL_SECONDS)
            if sys.stdin in readable:
                return
            for message in self._link.receive() if readable else ():
                unanswered = 0
                self._obey(message)
            for name, rank in list(self._ranks.items()):
                if (code := exit_code_of(rank)) is not None:
                    _kill(self._ranks.pop(name))  # its input workers
                    self._link.send(exited=name, code=code)

    def pass_on(self, number: int) -> None:
        for rank in list(self._ranks.values()):
            rank.send_signal(number)

    def _obey(self, message: dict[str, Any]) -> None:
        if "start" in message:
            self._ranks[message["start"]] = Process(self._program, os.environ | self._variables | message["variables"])
        elif "stop" in message:
            self.pass_on(signal.SIGUSR1)
        elif message.get("kill") in self._ranks:
            _kill(self._ranks[message["kill"]])


def _kill(rank: Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(rank.pid, signal.SIGKILL)


def main() -> int:
    told = json.loads(os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False).readline())
    try:
        if not (link := dial([told["address"]], told["port"], told["token"], told["name"])):
            raise HvdtrainError(
                f"{socket.gethostname()} cannot reach the launcher at {told['address']}, port {told['port']}. "
                "Open the TCP ports between the hosts."
            )
        agent = _Agent(link, told["program"], gloo_variables(told["address"], told["interface"]))
        with handling([signal.SIGTERM, signal.SIGUSR1], agent.pass_on), no_leftovers(), suppress(OSError):
            agent.run()
    except HvdtrainError as error:
        say(f"{ERROR_PREFIX}{error}")
        return error.exit_code
    return EXIT_DONE


if __name__ == "__main__":
    sys.exit(main())
