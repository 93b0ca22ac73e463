"""Real hosts on one machine: each has its own network, name, processes, mounts and sshd.

They are joined to each other only. Nothing outside their namespaces is changed, and all of it ends with them.
"""

import os
import shutil
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

SSH_PORT = 2222
ADDRESSES = {f"node-{letter}": f"10.77.0.{number}" for number, letter in enumerate("abcde", 1)}
_PATIENCE_SECONDS = 240


def wait_until(condition, what):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def require(*programs):
    if missing := [program for program in ("unshare", "nsenter", "ip", *programs) if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("needs root, to make namespaces")
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this machine does not allow namespaces")


class Machine:
    def __init__(self, name, folder):
        self.name = name
        self.folder = folder
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc"]
        # As PID 1, the shell reaps orphans. Its input ends when the tests do, however they end.
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "--fork", "--kill-child", "bash", "-c", "echo; read -r"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._holder.stdout.readline()
        (self._init,) = psutil.Process(self._holder.pid).children()
        self.pid = self._init.pid
        self.shell('hostname "$1"; ip link set lo up; mount -t tmpfs none /run; mount -t tmpfs none /dev/shm', name)
        self.replace_file("/etc/hosts", "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in ADDRESSES.items()))
        # UCX takes two hosts with one boot id for the same, and looks for its peer in shared memory.
        self.replace_file("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")

    def command(self, words, cwd="/"):
        # The folder is entered inside, so that it is this machine's own.
        return ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount", "--pid", "env", "-C", cwd, *words]

    def run(self, *words, check=True):
        result = subprocess.run(self.command(words), capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
        assert not (check and result.returncode), result.stderr
        return result.stdout

    def shell(self, script, *arguments):
        return self.run("sh", "-ec", script, "sh", *arguments)

    def replace_file(self, path, text):
        own = self.folder / f"{self.name}-{Path(path).name}"
        own.write_text(text)
        self.run("mount", "--bind", own, path)

    def private_folder(self, path):
        """Makes `path` this machine's own, and returns where to see it from outside."""
        own = path.with_name(f"{path.name}.{self.name}")
        own.mkdir(exist_ok=True)
        path.mkdir(exist_ok=True)
        self.run("mount", "--bind", own, path)
        return own

    def own(self, processes):
        """Those of the processes that are alive on this machine."""
        namespace = Path(f"/proc/{self.pid}/ns/pid").readlink()
        found = []
        for process in processes:
            with suppress(OSError, psutil.Error):
                is_here = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                found += [process] if is_here and process.status() != psutil.STATUS_ZOMBIE else []
        return found

    def programs(self):
        """The names of its processes, without a version as in `python3.11`."""
        return [it.info["name"].rstrip("0123456789.") for it in self.own(psutil.process_iter(["name"]))]

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._holder.communicate()


class Network:
    """node-a, node-b and so on, on one switch. Their ssh trusts exactly their own host key."""

    def __init__(self, folder, hosts=2):
        self._folder = folder
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        self.known_hosts = folder / "known_hosts"
        self.known_hosts.write_text(f"* {(folder / 'host_key.pub').read_text()}")
        self._switch = Machine("switch", folder)
        self._switch.shell("ip link add lan type bridge; ip link set lan up")
        self._machines = [self._switch]
        self.hosts = [self._boot(name) for name in list(ADDRESSES)[:hosts]]
        self.a, self.b, *_ = self.hosts

    def plug_in_server(self):
        """A third machine that both reach, and its address."""
        self._switch.shell('ip address add "$1/24" dev lan', address := "10.77.0.9")
        return self._switch, address

    def unplug(self, machine):
        """Its peers get no word of it, as when a host loses power."""
        self._switch.run("ip", "link", "set", machine.name, "down")

    def plug_in(self, machine):
        self._switch.run("ip", "link", "set", machine.name, "up")

    def close(self):
        for machine in self._machines:
            with suppress(ValueError):  # a test has killed it
                machine.kill()

    def _boot(self, name):
        folder = self._folder
        self._machines.append(machine := Machine(name, folder))
        cable = [name, "netns", self._switch.pid, "type", "veth", "peer", "name", "eth0", "netns", machine.pid]
        subprocess.run(["ip", "link", "add", *map(str, cable)], check=True)
        self._switch.run("ip", "link", "set", name, "master", "lan", "up")
        machine.shell('ip address add "$1/24" dev eth0; ip link set eth0 up', ADDRESSES[name])
        machine.replace_file(
            "/etc/ssh/ssh_config",
            f'IdentityFile "{folder}/user_key"\nIdentitiesOnly yes\nStrictHostKeyChecking yes\n'
            f'UserKnownHostsFile "{self.known_hosts}"\n',
        )
        machine.replace_file(
            "/etc/ssh/sshd_config",
            f'Port {SSH_PORT}\nHostKey "{folder}/host_key"\nAuthorizedKeysFile "{folder}/user_key.pub"\n'
            "StrictModes no\nPasswordAuthentication no\n",
        )
        machine.shell('mkdir /run/sshd; "$1" >/dev/null 2>&1', shutil.which("sshd"))
        wait_until(lambda: str(SSH_PORT) in machine.run("ss", "-Htln"), f"sshd on {name}")
        return machine

    def add_docker_bridges(self):
        """The same addresses on every host, as Docker and Compose set up. MPI hangs unless it keeps off them."""
        for machine in (self.a, self.b):
            for number, name in [(17, "docker0"), (18, "br-3f9a1c07be42")]:
                machine.shell(
                    'ip link add "$2" up type bridge; ip address add "172.$1.0.1/16" dev "$2"\n'
                    'ip link add "veth$1" up master "$2" type veth peer name "guest$1"; ip link set "guest$1" up',
                    str(number),
                    name,
                )


class Slurm:
    """Both hosts of a network as nodes, with their own munge key. `machine` is also the controller."""

    def __init__(self, network, folder):
        self.machine = network.a
        settings = f"""
            ClusterName=test
            SlurmctldHost=node-a
            SlurmUser=root
            StateSaveLocation=/run/state
            SlurmdSpoolDir=/run/spool
            TmpFS=/run  # for PMIx, as the nodes share /tmp
            SlurmctldLogFile={folder}/slurmctld.log
            SlurmdLogFile={folder}/slurmd-%h.log
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            JobAcctGatherType=jobacct_gather/none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            ReturnToService=2
            NodeName=node-a,node-b CPUs=8
            PartitionName=main Nodes=ALL Default=YES
        """
        subprocess.run(["mungekey", "--keyfile", folder / "munge.key"], check=True)
        for machine, daemons in [(network.a, "slurmctld; slurmd"), (network.b, "slurmd")]:
            machine.shell("mkdir -p /etc/slurm; mount -t tmpfs none /etc/slurm; mkdir /run/munge /run/state /run/spool")
            machine.shell('printf %s "$1" > /etc/slurm/slurm.conf', settings)
            machine.shell(
                "exec >/dev/null 2>&1; cd /run/munge\n"
                f'munged --force --key-file "$1" --log-file "$PWD/log" --seed-file "$PWD/seed"; {daemons}',
                folder / "munge.key",
            )
        wait_until(lambda: self.machine.run("sinfo", "-h", "-o", "%t", check=False).strip() == "idle", "idle nodes")

    def job(self, number):
        fields = self.machine.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)
