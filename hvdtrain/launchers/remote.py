"""Starts a process on another host with the same Python, working folder and environment as on this host."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hvdtrain.errors import without_passwords
from hvdtrain.launchers.hosts import is_local
from hvdtrain.stores.clouds import SETTINGS

SSH_FAILED = 255

_FORWARDED_PREFIXES = (
    *("NCCL_", "HOROVOD_", "HVDTRAIN_", "TF_", "XLA_", "KERAS_", "CUDA_", "CUDNN_"),
    *("OMP_", "KMP_", "UCX_", "FI_", "MPI4PY_", "PYTHON"),
)
_FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "HF_HOME", "XDG_CACHE_HOME", *SETTINGS)
# Terraform and OpenTofu share TensorFlow's prefix, and any of their variables may hold a secret.
_TERRAFORMS = re.compile(
    r"TF_(VAR|TOKEN|CLI|CLOUD|HTTP|LOG|ACC|BACKEND|PLUGIN|REGISTRY|ENCRYPTION|WORKSPACE|INPUT|IN_AUTOMATION)(_|$)"
)
_SOUNDS_SECRET = re.compile(r"(?i)TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|_(KEY|PASS|PWD|PAT|AUTH|DSN)(_|$)")


def forwarded_names() -> list[str]:
    """Returns the names of the environment variables that ranks need.

    Other variables, including credentials, are forwarded only if `-x` names them.
    """
    by_prefix = [name for name in os.environ if name.startswith(_FORWARDED_PREFIXES) and not _may_be_secret(name)]
    names = {*by_prefix, *(os.environ.keys() & _FORWARDED_NAMES)}
    return sorted(name for name in names if re.fullmatch(r"\w+", name, re.ASCII))  # a shell cannot set any other names


def _may_be_secret(name: str) -> bool:
    value = os.environ[name]
    return bool(_TERRAFORMS.match(name) or _SOUNDS_SECRET.search(name)) or without_passwords(value) != value


def python_module(module: str, *words: str) -> list[str]:
    return [sys.executable, "-m", module, *words]


def with_variables(variables: dict[str, str], command: Sequence[str]) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *command]


def with_own_umask(command: Sequence[str]) -> list[str]:
    """Wraps `command` to run with this host's umask. Another host's own umask might make the files world-readable."""
    return ["sh", "-c", f'umask {_umask()} && exec "$@"', "sh", *command]


def _umask() -> str:
    """Returns the umask by asking a shell, because os.umask can read it only by changing it for all threads."""
    return subprocess.run(["sh", "-c", "umask"], capture_output=True, text=True, check=True).stdout.strip()


class Login(NamedTuple):
    command: list[str]
    first_input: bytes  # write this to the command's standard input before the program's own input


@dataclass(frozen=True)
class Ssh:
    port: int | None = None

    def options(self) -> list[str]:
        """Returns options that make ssh never prompt, and detect an unresponsive host within a minute.

        Host key checking is left to the user's configuration.
        """
        settings = ["BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=10", "ServerAliveCountMax=5"]
        return [*(["-p", str(self.port)] if self.port else []), *(f"-o{setting}" for setting in settings)]

    def login(self, host: str, words: Sequence[str], exports: Sequence[str] = ()) -> Login:
        """Returns the command that runs `words` on `host`, which may be this machine.

        Environment variables are sent through standard input, because any user of either machine can read a command
        line.
        """
        if is_local(host):
            return Login(list(words), b"")
        assignments = [f"export {name}={shlex.quote(os.environ[name])}\n" for name in [*forwarded_names(), *exports]]
        script = os.fsencode("".join(assignments))
        # Use sh, whatever the login shell is. dd reads exactly the script, and leaves the remaining input to the
        # program.
        program = ["sh", "-c", f'eval "$(dd bs=1 count={len(script)} 2>/dev/null)" && exec "$@"', "sh", *words]
        line = f"cd {shlex.quote(str(Path.cwd()))} && umask {_umask()} && exec {shlex.join(program)}"
        return Login(["ssh", "-T", *self.options(), host, line], script)

    def real_name(self, host: str) -> str:
        """Returns the host name or address behind `user@host`, or behind an alias in the user's ssh configuration."""
        settings = subprocess.run(["ssh", "-G", host], capture_output=True, text=True).stdout
        return match[1] if (match := re.search(r"^hostname (.+)$", settings, re.MULTILINE)) else host
