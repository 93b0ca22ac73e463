"""Starts ranks without MPI, and otherwise behaves like mpirun.

`horovodrun --gloo` is unsuitable because it turns off ssh's host-key checking, kills the ranks five seconds after any
signal, and exits with 1 whatever status the ranks failed with.
"""

import argparse
import signal
import sys

from hvdtrain.errors import EXIT_FAILED
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.coordinator import Coordinator
from hvdtrain.launchers.hosts import assign_ranks, parse_hosts
from hvdtrain.launchers.processes import Orders
from hvdtrain.launchers.remote import Ssh


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", required=True)
    parser.add_argument("--min_np", type=int)
    parser.add_argument("--ssh_port", type=int)
    parser.add_argument("--interface")
    parser.add_argument("--export", action="append", default=[])
    end = sys.argv.index("--")
    args = parser.parse_args(sys.argv[1:end])
    hosts = assign_ranks(parse_hosts(args.hosts), {}, None)
    transport = Transport(True, Ssh(args.ssh_port), args.interface, args.export, args.min_np)
    with Orders().from_signals(stop=[signal.SIGUSR1], abort=[signal.SIGTERM, signal.SIGINT]) as orders:
        code = Coordinator(hosts, transport, sys.argv[end + 1 :]).run(orders)
    return EXIT_FAILED if code is None else code


if __name__ == "__main__":
    sys.exit(main())
