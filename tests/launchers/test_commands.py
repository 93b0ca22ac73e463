"""The commands that `launch` builds, run under the real launchers."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdtrain.cli import main
from hvdtrain.cluster.bridges import keep_mpi_off_bridges
from hvdtrain.install.mpi import Mpi
from hvdtrain.launchers import commands
from hvdtrain.launchers.commands import Transport
from hvdtrain.launchers.hosts import Host
from hvdtrain.launchers.processes import Orders, Process, no_leftovers, wait_for
from hvdtrain.launchers.remote import Ssh
from hvdtrain.launchers.survey import Facts

ECHO = [sys.executable, "-c", "import json, os, sys; os.write(1, json.dumps(sys.argv[1:]).encode() + b'\\n')"]
TWO_HERE = [Host("localhost", 2)]
texts = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(lambda text: text != ":"))
AWKWARD_TEXTS = ["a b", "it's", '"q"', "$HOME", "`id`", "", "a\nb", "\\", "*", ";", "--", "-np", "#", "~", "@@x"]


def dry_run(capsys, *words):
    assert main(["launch", "--dry_run", *words]) == 0
    return shlex.split(capsys.readouterr().out)


def after(words, flag):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]


@pytest.mark.parametrize("gloo", [False, True])
@settings(derandomize=True, deadline=None, max_examples=3)
@given(texts)
@example(AWKWARD_TEXTS)
def test_any_text_reaches_each_rank_through_the_printed_command(gloo, words):
    printed = shlex.join(Transport(gloo).command(TWO_HERE, [*ECHO, *words]))
    result = subprocess.run(["sh", "-c", printed], capture_output=True, text=True, timeout=120, check=True)
    assert [json.loads(line) for line in result.stdout.splitlines()] == [words] * 2


@settings(derandomize=True, deadline=None, max_examples=20)
@given(texts)
@example(AWKWARD_TEXTS)
def test_any_text_survives_the_shell_behind_ssh(words):
    command, first_input = Ssh().login("elsewhere", [*ECHO, *words])
    assert json.loads(subprocess.check_output(["sh", "-c", command[-1]], input=first_input, timeout=120)) == words


def test_a_colon_as_a_value_starts_no_second_program():
    result = subprocess.check_output(Transport(gloo=False).command(TWO_HERE, [*ECHO, "--log_dir", ":"]), timeout=120)
    assert json.loads(result.splitlines()[0]) == ["--log_dir=:"]


@pytest.mark.parametrize("gloo", [False, True])
@pytest.mark.parametrize("status", [0, 2, 17, 75])
def test_the_ranks_status_is_the_jobs(gloo, status):
    with no_leftovers():
        job = Process(Transport(gloo).command(TWO_HERE, ["sh", "-c", f"exit {status}"]), stderr=subprocess.DEVNULL)
        assert wait_for([job], Orders()) == status


@pytest.mark.parametrize("gloo", [False, True])
def test_a_stop_before_the_ranks_have_handlers_is_still_a_stop(gloo):
    orders = Orders()
    orders.stop = True
    with no_leftovers():
        assert wait_for([Process(Transport(gloo).command(TWO_HERE, ["sleep", "600"]))], orders, grace=120) == 75


def test_an_orphan_in_its_own_session_is_not_left_behind():
    with no_leftovers():
        orphan = int(subprocess.check_output(["sh", "-c", "setsid sleep 600 >/dev/null & echo $!"]))
        assert Path(f"/proc/{orphan}").exists()
    assert not Path(f"/proc/{orphan}").exists()


def test_signal_handlers_are_given_back(capsys):
    before = signal.getsignal(signal.SIGINT)
    dry_run(capsys, "-np", "2")
    assert signal.getsignal(signal.SIGINT) is before


def test_a_dry_run_imports_no_tensorflow():
    check = (
        "import sys, hvdtrain.cli as c; c.main(['launch', '-np', '2', '--dry_run']); exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def test_the_default_is_a_rank_for_each_gpu(capsys, monkeypatch):
    monkeypatch.setattr("hvdtrain.launchers.roster.nvidia_gpu_count", lambda: 8)
    assert after(dry_run(capsys), "--hosts") == ["localhost:8"]
    assert after(dry_run(capsys, "--mpi"), "-np") == ["8"]
    assert dry_run(capsys, "--", "--device", "cpu")[0] == sys.executable


@pytest.mark.parametrize(
    ("mpi", "passing"), [(("openmpi", "4.1.4"), "-x"), (("openmpi", "5.0.7"), "-x"), (("mpich", "4.2.1"), "-genv")]
)
def test_between_hosts_nccl_chooses_its_network_and_secrets_stay_off_the_command_line(
    capsys, monkeypatch, mpi, passing
):
    monkeypatch.setattr(commands, "find_mpi", lambda: Mpi(*mpi, Path("mpirun")))
    monkeypatch.setenv("ASKED_FOR", "secret")
    monkeypatch.setenv("NOT_ASKED_FOR", "secret")
    line = " ".join(dry_run(capsys, "-H", "a:4,b:4", "-x", "ASKED_FOR")).replace("=", " ")
    assert f"{passing} NCCL_DEBUG WARN" in line
    assert "NCCL_SOCKET_IFNAME" not in line
    assert "-bind-to none" in line
    assert "ASKED_FOR" in line
    assert not any(word in line for word in ("secret", "NOT_ASKED_FOR", "StrictHostKeyChecking", "KnownHosts"))


def test_open_mpi_5_is_not_told_to_exclude_loopback_for_its_daemons(capsys, monkeypatch):
    monkeypatch.setattr(commands, "find_mpi", lambda: Mpi("openmpi", "5.0.7", Path("mpirun")))
    assert after(dry_run(capsys, "-H", "a:4,b:4"), "prte_if_exclude") == ["docker0"]


def test_the_users_own_settings_win(capsys, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    monkeypatch.setenv("OMPI_MCA_pml", "ucx")
    words = dry_run(capsys, "-H", "a:4,b:4", "--network_interface", "eth1")
    assert [setting for setting in after(words, "-x") if "IFNAME" in setting] == ["NCCL_SOCKET_IFNAME=ib0"]
    assert after(words, "btl_tcp_if_include") == ["eth1"]
    assert "pml" not in words


def test_the_sites_list_of_interfaces_is_not_contradicted(capsys, monkeypatch, tmp_path):
    assert after(dry_run(capsys, "-H", "a:4,b:4"), "btl_tcp_if_exclude") == ["lo,docker0"]
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_tcp_if_include = ib0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert after(dry_run(capsys, "-H", "a:4,b:4"), "btl_tcp_if_exclude") == []


@pytest.mark.parametrize(
    ("chosen", "avoided"),
    [({}, "127.0.0.1/8,sppp,docker0,virbr1"), ({"exclude": "lo"}, "lo,docker0,virbr1"), ({"include": "eth0"}, None)],
)
def test_a_rank_adds_its_hosts_bridges_to_what_mpi_avoids(monkeypatch, chosen, avoided):
    monkeypatch.setattr(socket, "if_nameindex", lambda: enumerate(["lo", "eth0", "docker0", "br-ex", "virbr1"]))
    with mock.patch.dict(os.environ, {f"OMPI_MCA_btl_tcp_if_{kind}": names for kind, names in chosen.items()}):
        keep_mpi_off_bridges()
        assert os.environ.get("OMPI_MCA_btl_tcp_if_exclude") == avoided  # noqa: SIM112


def test_the_network_interface_reaches_ranks_that_srun_starts(capsys, monkeypatch):
    wanted = {"OMPI_MCA_btl_tcp_if_include=eth1", "NCCL_SOCKET_IFNAME=eth1"}
    assert main(["launch", "--dry_run", "--slurm", "-np", "2", "--network_interface", "eth1"]) == 0
    assert wanted <= set(capsys.readouterr().out.split())
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    words = dry_run(capsys, "-np", "2", "--network_interface", "eth1")
    assert wanted <= set(words[: words.index("srun")])


def test_ranks_that_srun_starts_get_the_layers_that_mpiruns_get(capsys, monkeypatch):
    words = dry_run(capsys, "-H", "a:4,b:4")
    wanted = {f"OMPI_MCA_{name}={after(words, name)[0]}" for name in ("pml", "btl")}
    assert main(["launch", "--dry_run", "--slurm", "-np", "8", "--nodes", "2"]) == 0
    assert wanted <= set(capsys.readouterr().out.replace("'", "").split())
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    assert set(dry_run(capsys)) >= wanted
    assert "NCCL_SOCKET_IFNAME" not in str(dry_run(capsys))
    monkeypatch.setenv("OMPI_MCA_pml", "ucx")
    assert [word for word in dry_run(capsys) if "_pml" in word] == ["OMPI_MCA_pml=ucx"]


def test_a_dry_run_shows_a_variable_that_was_given_with_its_value(capsys, monkeypatch):
    monkeypatch.setenv("COLOUR", "")  # so that it is restored
    assert dry_run(capsys, "-np", "2", "-x", "COLOUR=light blue")[:2] == ["env", "COLOUR=light blue"]


def test_a_time_stamped_run_folder_is_settled_once(capsys):
    assert dry_run(capsys, "-np", "3", "--", "--log_dir", "run-{ranks}")[-1] == "--log_dir=run-3"


def test_a_task_that_srun_started_becomes_a_rank(capsys, monkeypatch):
    for name, value in {"JOB_ID": 7, "STEP_ID": 0, "PROCID": 0, "STEP_NUM_TASKS": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert dry_run(capsys, "--", "--seed", "1") == [sys.executable, "-m", "hvdtrain", "--seed", "1"]
    refused = subprocess.run([sys.executable, "-m", "hvdtrain", "launch", "-np", "8"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "SLURM_STEP_NUM_TASKS=4" in refused.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-np 9 -H a:4,b:4", "asks for 9 ranks, and the hosts have 8 slots"),
        ("-np 0", "at least 1"),
        ("--min_np 2 --mpi", "MPI cannot go on without a rank"),
        ("-H a:4 -np 2 --min_np 3", "more than -np 2"),
        ("--hostfile nowhere", "nowhere: cannot be read"),
        ("--time 10", "Add --slurm"),
        ("--slurm", "needs -np"),
        ("--slurm -np 2 --time 1h", "not one of Slurm's forms"),
        ("--slurm -np 2 -- --model resnet5O", "unknown model 'resnet5O'"),
        ("--kubernetes --image i -- --model resnet5O", "unknown model 'resnet5O'"),
        ("--slurm -H a:2", "Slurm chooses the hosts"),
        ("-p 70000", "port from 1 to 65535"),
        ("-x NO_SUCH_VARIABLE", "not a variable that is set"),
        ("--strategy demo", "goes after `--`"),
        ("-- --strategi demo", "Did you mean --strategy"),
        ("-- --strategy nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_bad_flags_are_refused(capsys, words, complaint):
    assert main(["launch", "--dry_run", *words.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_hosts_differ_by_version_and_not_by_build():
    def host(**versions):
        return Facts(versions, gpus=0, cores=1, shared_memory=0, interfaces=[])

    assert host(horovod="0.28.1+cpu").differences(host(horovod="0.28.1+cuda")) == ""
    assert host(keras="3.16.0").differences(host(keras="3.17.0")) == "keras 3.16.0 against 3.17.0"
