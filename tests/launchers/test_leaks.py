"""Nothing listens that need not, and secrets and private files stay where they are."""

import ipaddress
import json
import os
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from hvdtrain.atomic import write_atomically
from hvdtrain.cluster.loopback import is_on_one_host, keep_to_loopback
from hvdtrain.errors import InputError, without_passwords
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import Host
from hvdtrain.launchers.remote import Ssh, forwarded_names
from hvdtrain.terminal import warn
from tests.launchers.bench import HVDTRAIN

SECRETS = {
    "TF_VAR_region": "hunter2",
    "TF_HTTP_USERNAME": "hunter2",
    "TF_CLI_ARGS_init": "-backend-config=key=hunter2",
    "TF_ENCRYPTION": "hunter2",
    "PYTHON_GITLAB_TOKEN": "hunter2",
    "HOROVOD_SECRET_KEY": "hunter2",
    "NCCL_PROFILER_API_KEY": "hunter2",
    "KERAS_MIRROR": "https://me:hunter2@mirror.invalid/",
}
TUNING = "TF_GPU_THREAD_MODE TF_XLA_FLAGS TF_CPP_MIN_LOG_LEVEL TF_ENABLE_ONEDNN_OPTS XLA_FLAGS CUDA_CACHE_PATH".split()  # noqa: SIM905
TUNING += ["NCCL_IB_PKEY", "HOROVOD_CYCLE_TIME", "LD_LIBRARY_PATH", "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"]


@pytest.fixture
def umask_077():
    before = os.umask(0o077)
    yield
    os.umask(before)


def exposed_listeners(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            listening = [it.laddr.ip for it in process.net_connections("tcp") if it.status == psutil.CONN_LISTEN]
            found |= {(process.name(), ip) for ip in listening if not ipaddress.ip_address(ip).is_loopback}
    return found


@pytest.mark.ranks
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param([*HVDTRAIN, "launch", "-H", "localhost:1,127.0.0.1:1", "--"], id="launch"),
        pytest.param(["horovodrun", "--disable-cache", "-np", "2", *HVDTRAIN], id="horovodrun", marks=pytest.mark.slow),
    ],
)
def test_on_one_host_only_a_launcher_of_others_listens_beyond_loopback(bench, launcher):
    bench.held_saves.touch()
    job = bench.start(*launcher, *bench.flags)
    job.wait_until((bench.folder / "saving").exists, "the first save")
    assert len(bench.ranks()) == 2
    assert exposed_listeners(bench.ranks() if launcher[0] == "horovodrun" else bench.processes()) == set()


def test_a_lone_process_starts_mpi_without_a_daemon():
    program = "from hvdtrain.cluster.loopback import *; keep_to_loopback(); import mpi4py.MPI; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as started:
        started.stdout.readline()
        exposed = exposed_listeners([own := psutil.Process(started.pid), *own.children(recursive=True)])
        started.communicate(b"\n")
    assert (exposed, started.returncode) == (set(), 0)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("HOROVOD_RANK=0 HOROVOD_SIZE=4 HOROVOD_LOCAL_SIZE=4", True),
        ("HOROVOD_RANK=0 HOROVOD_SIZE=4 HOROVOD_LOCAL_SIZE=2", False),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", True),
        ("PMI_RANK=1 PMI_SIZE=2", False),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=1", True),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2", False),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 SLURM_STEP_NUM_NODES=1", False),
    ],
)
def test_a_rank_knows_whether_its_job_has_other_hosts(variables, expected):
    variables = dict(entry.split("=") for entry in variables.split())
    assert is_on_one_host(variables) == expected
    with mock.patch.dict(os.environ, variables, clear=True):
        keep_to_loopback()
        assert os.environ.get("NCCL_SOCKET_IFNAME") == ("lo" if expected else None)


def test_on_one_host_the_users_own_network_settings_stand():
    own = {"NCCL_SOCKET_IFNAME": "ib0", "OMPI_MCA_btl": "^vader"}
    with mock.patch.dict(os.environ, own, clear=True):
        keep_to_loopback()
        assert own.items() <= os.environ.items()


def test_a_horovod_without_gloo_is_started_by_mpirun(monkeypatch, tmp_path, capsys):
    two_here = [Host("localhost", 2)]
    assert "hvdtrain.launchers.gloo" in Transport().command(two_here, ["true"])
    (tmp_path / "horovod/tensorflow").mkdir(parents=True)
    (tmp_path / "horovod/__init__.py").touch()
    (tmp_path / "horovod/tensorflow/mpi_lib.so").write_bytes(b"horovod_gloo_built HOROVOD_GLOO_IFACE")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "horovod", raising=False)
    assert Transport().command(two_here, ["true"]) == Transport(gloo=False).command(two_here, ["true"])
    assert capsys.readouterr().err.count("has no Gloo") == 1


def test_on_one_host_no_network_interface_is_used():
    assert "eth7" not in str(Transport(interface="eth7").command([Host("localhost", 2)], ["true"]))


@pytest.mark.parametrize("flags", [["-H", "a:1,b:1"], ["-H", "a:1,b:1", "--gloo"], ["--slurm", "-np", "2"]], ids=str)
def test_tuning_travels_and_secrets_do_not(cli, monkeypatch, flags):
    for name, value in (SECRETS | dict.fromkeys(TUNING, "1")).items():
        monkeypatch.setenv(name, value)
    printed = cli("launch", "--dry_run", *flags)
    assert not [word for word in [*SECRETS, "hunter2"] if word in printed]
    assert set(forwarded_names()) & {*SECRETS, *TUNING} == {*TUNING}


def test_a_login_gets_its_variables_and_umask_with_no_value_on_a_command_line(monkeypatch, umask_077):
    sent = {"AWS_ENDPOINT_URL": "http://me:hunter2@store.invalid", "ASKED_FOR": "hunter2 é\n'$(x)\n\n"}
    for name, value in (sent | SECRETS).items():
        monkeypatch.setenv(name, value)
    report = "import json, os; print(json.dumps([dict(os.environ), os.umask(0), input()]))"
    command, first_input = Ssh().login("elsewhere", [sys.executable, "-c", report], ["ASKED_FOR"])
    assert "hunter2" not in str(command)
    there = subprocess.check_output(["sh", "-c", command[-1]], input=first_input + b"rest\n", env={}, umask=0)
    variables, umask, rest = json.loads(there)
    assert sent.items() <= variables.items() and not variables.keys() & SECRETS
    assert (umask, rest) == (0o077, "rest")


def test_ranks_that_mpirun_starts_elsewhere_get_our_umask(umask_077):
    words = Transport().command([Host("a", 1), Host("b", 1)], ["sh", "-c", "umask"])
    assert subprocess.check_output(words[words.index("sh") :], umask=0, text=True) == "0077\n"


@pytest.mark.parametrize(
    "address",
    [
        "s3://AKIA:hunter2/more+@bucket/data",
        "https://me:p@ss:hunter2@host/data",
        "https://hunter2@host/data",
        "postgresql://:hunter2@host:5432/runs",
        "https://host/data?X-Amz-Signature=hunter2&part=1",
        "https://account.invalid/data?sv=1&sig=hunter2",
    ],
)
def test_no_message_prints_a_password(cli, capsys, address):
    warn(f"{address}: is slow")
    said = [capsys.readouterr().err, str(InputError(f"{address}: is gone")), cli("status", address, expect=2)]
    said.append(cli("plan", "--strategy", address, expect=2))
    assert all("***" in message and "hunter2" not in message for message in said), said


@pytest.mark.parametrize("text", ["http://host:5000/@me", "abfss://box@account/x", "steps@3 me@host:4", "s3://b/a:b"])
def test_other_addresses_are_left_as_they_are(text):
    assert without_passwords(text) == text


def test_a_rewritten_file_keeps_its_mode_and_a_new_one_follows_the_umask(tmp_path, umask_077):
    write_atomically(file := tmp_path / "summary.json", "first")
    assert file.stat().st_mode & 0o777 == 0o600
    os.umask(0)
    file.chmod(0o640)
    write_atomically(file, "second")
    assert (file.stat().st_mode & 0o777, file.read_text()) == (0o640, "second")
