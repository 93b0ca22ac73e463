"""Finds the MPI that is already on this machine."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hvdtrain.errors import InputError


@dataclass(frozen=True)
class Mpi:
    kind: Literal["openmpi", "mpich"]
    version: str
    mpirun: Path

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def compiler(self) -> Path:
        return self.mpirun.with_name("mpicxx")

    def __str__(self) -> str:
        return f"{'Open MPI' if self.kind == 'openmpi' else 'MPICH'} {self.version}"


def find_mpi() -> Mpi | None:
    if (mpirun := _find_program("mpirun")) is None:
        return None
    banner = subprocess.run([mpirun, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    return identify_mpi(Path(mpirun).absolute(), banner)


def identify_mpi(mpirun: Path, banner: str) -> Mpi:
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d\S*)", banner):
        return Mpi("openmpi", match[1], mpirun)
    if match := re.search(r"HYDRA build details:\s+Version:\s+(\d\S*)", banner):
        return Mpi("mpich", match[1], mpirun)
    raise InputError(
        f"{mpirun} is neither Open MPI nor MPICH: `mpirun --version` says {banner.strip()[:200]!r}. "
        "Put one of the two first on PATH."
    )


def open_mpi_interfaces(framework: Literal["btl", "oob"]) -> dict[str, str]:
    """Returns Open MPI's `include` and `exclude` lists of TCP interfaces, from the environment or the site's files.

    Returns an empty dict if Open MPI is not installed.
    """
    if (ompi_info := _find_program("ompi_info")) is None:
        return {}
    query = [ompi_info, "--param", framework, "tcp", "--level", "9", "--parsable"]
    answer = subprocess.run(query, capture_output=True, text=True, errors="replace").stdout
    return dict(re.findall(r'_tcp_if_(include|exclude):value:"?(.*?)"?$', answer, re.MULTILINE))


def _find_program(name: str) -> str | None:
    """Returns a program's path. Like mpi4py, it prefers the Python environment's own MPI to the MPI on PATH."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.prefix) / "bin"), *os.get_exec_path()]))
