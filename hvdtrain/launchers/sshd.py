"""Runs sshd as the main process of a worker container: a worker pod, or another host of `launch -H`.

The job's key pair in ~/.ssh is both the only authorized login key and the host key, so the image contains no key.
"""

import argparse
import os
import re
import secrets
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from hvdtrain.cluster.environment import placement
from hvdtrain.cluster.seats import SEAT
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, HvdtrainError, InputError
from hvdtrain.launchers.processes import POLL_SECONDS, Orders, Process, no_leftovers
from hvdtrain.terminal import say

PORT = 2222  # port 22 is already taken when the container uses the host's network
_STATE = Path("/run/hvdtrain")
# This file holds an ID that is unique to the container. It is deleted once the container has been told to stop.
IDENTITY = _STATE / "identity"
_KEY_NAMES = ("id_ed25519", "id_ecdsa", "id_rsa")
_PARTING_SECONDS = 20


def serve(port: int) -> None:
    """Runs sshd until a stop signal arrives, then asks the ranks to save or leave, and waits for them.

    Exiting any earlier would end the container and kill its ranks.
    """
    stop_signals = [signal.SIGTERM, signal.SIGINT]
    with Orders().from_signals(stop=stop_signals, abort=[]) as orders, no_leftovers():
        for folder in (_STATE, Path("/run/sshd")):
            folder.mkdir(0o700, exist_ok=True)
        server = Process(_command(port, _job_key(), _save_environment()))
        IDENTITY.write_text(secrets.token_hex(8))
        say(f"Waiting for the launcher on port {port}")
        while not orders.stop:
            if server.poll() is not None:
                raise HvdtrainError(f"sshd ended with status {server.returncode}; its reason is above.")
            _reap_orphans(server)
            time.sleep(1)
        IDENTITY.unlink()
        _stop_ranks(server)


def _job_key() -> Path:
    folder = Path.home() / ".ssh"
    for name in _KEY_NAMES:
        if (folder / name).exists() and (folder / f"{name}.pub").exists():
            return folder / name
    raise InputError(
        f"{folder}: holds no key pair. Make one for the job with `ssh-keygen -t ed25519 -N '' -f KEYS/id_ed25519`, "
        f"and mount KEYS at {folder} in each of its containers."
    )


def _save_environment() -> Path:
    """Saves the container's environment to a script, and returns the script's path.

    sshd starts each login with an empty environment, which would lose the container's credentials and settings.
    """
    names = [name for name in os.environ if re.fullmatch(r"(?!SSH_)[A-Za-z_]\w*", name, re.ASCII)]
    script = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in names)
    (path := _STATE / "environment").write_bytes(os.fsencode(script))
    return path


def _command(port: int, key: Path, environment: Path) -> list[str]:
    settings = {
        "AuthorizedKeysFile": f'"{key}.pub"',
        "AuthenticationMethods": "publickey",
        "StrictModes": "no",  # a mounted folder may have any owner
        "DisableForwarding": "yes",
        "PidFile": "none",
        "LogLevel": "ERROR",
        "ClientAliveInterval": "10",  # so that ranks do not outlive an unresponsive launcher
        "ClientAliveCountMax": "5",
        "ForceCommand": f'. {environment}; eval "${{SSH_ORIGINAL_COMMAND:-exec sh}}"',
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    return ["/usr/sbin/sshd", "-D", "-e", "-f", os.devnull, "-p", str(port), "-h", str(key), *options]


def _stop_ranks(server: Process) -> None:
    asked: set[psutil.Process] = set()
    deadline = time.monotonic() + _PARTING_SECONDS  # time for the ssh sessions to return the ranks' status
    while (others := _others(server)) and time.monotonic() < deadline:
        for rank in filter(_is_rank, others):
            deadline = time.monotonic() + _PARTING_SECONDS
            if rank not in asked:
                with suppress(psutil.Error):
                    # TERM lets the rest of a job with --min_np go on, but mpirun takes it for a crash.
                    rank.send_signal(signal.SIGTERM if SEAT in rank.environ() else signal.SIGUSR1)
                asked.add(rank)
        time.sleep(5 * POLL_SECONDS)
        _reap_orphans(server)


def _others(server: Process) -> list[psutil.Process]:
    return [process for process in psutil.Process().children(recursive=True) if process.pid != server.pid]


def _is_rank(process: psutil.Process) -> bool:
    """Returns whether `process` is a rank. Its parent is checked too, as input workers inherit a rank's variables."""
    with suppress(psutil.Error):
        parent = process.parent()
        return bool(placement(process.environ()) and parent and not placement(parent.environ()))
    return False


def _reap_orphans(server: Process) -> None:
    for child in psutil.Process().children():
        if child.pid != server.pid:
            os.waitpid(child.pid, os.WNOHANG)


def main() -> int:
    parser = argparse.ArgumentParser("sshd", description=__doc__)
    parser.add_argument("-p", "--port", type=int, default=PORT)
    try:
        serve(parser.parse_args().port)
    except HvdtrainError as error:
        say(f"{ERROR_PREFIX}{error}")
        return error.exit_code
    return EXIT_DONE


if __name__ == "__main__":
    sys.exit(main())
