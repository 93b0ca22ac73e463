"""Starts ranks without MPI, and otherwise behaves like mpirun.

`horovodrun --gloo` is unsuitable because it turns off ssh's host-key checking, kills the ranks five seconds after any
signal, and exits with 1 whatever status the ranks failed with.
"""

import argparse
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from hvdtrain.errors import EXIT_FAILED
from hvdtrain.launchers.gloo_host import Share, address_towards
from hvdtrain.launchers.hosts import Host, assign_ranks, is_local, parse_hosts
from hvdtrain.launchers.processes import Orders, Process, wait_for
from hvdtrain.launchers.remote import Ssh, python_module
from hvdtrain.launchers.rendezvous import serve_store


class _HostProcess(Process):
    """The process that runs one host's ranks. It is controlled through standard input, as ssh forwards no signals."""

    def __init__(self, ssh: Ssh, host: Host, share: Share, exports: Sequence[str]) -> None:
        login = ssh.login(host.name, python_module("hvdtrain.launchers.gloo_host"), exports)
        super().__init__(login.command, stdin=subprocess.PIPE)
        self._send(login.first_input + share.to_line())

    def request_stop(self) -> None:
        self._send(b"\n")

    def end(self) -> None:
        assert self.stdin
        self.stdin.close()

    def _send(self, line: bytes) -> None:
        assert self.stdin
        with suppress(BrokenPipeError):
            self.stdin.write(line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", required=True)
    parser.add_argument("--ssh_port", type=int)
    parser.add_argument("--interface")
    parser.add_argument("--export", action="append", default=[])
    end = sys.argv.index("--")
    args = parser.parse_args(sys.argv[1:end])
    program = sys.argv[end + 1 :]
    hosts = assign_ranks(parse_hosts(args.hosts), {}, None)
    ssh = Ssh(args.ssh_port)
    slots = [host.slots for host in hosts]
    remote = next((host.name for host in hosts if not is_local(host.name)), None)
    own_address = address_towards(ssh.real_name(remote)) if remote else "127.0.0.1"
    interface = args.interface if remote else "lo"
    with (
        Orders().from_signals(stop=[signal.SIGUSR1], abort=[signal.SIGTERM, signal.SIGINT]) as orders,
        serve_store(own_address) as store,
    ):
        processes = [
            _HostProcess(ssh, host, Share(slots, index, own_address, store.port, interface, program, {}), args.export)
            for index, host in enumerate(hosts)
        ]
        code = wait_for(processes, orders)
    return EXIT_FAILED if code is None else code


if __name__ == "__main__":
    sys.exit(main())
