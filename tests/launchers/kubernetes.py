"""A real API server, and pods on made-up hosts. This stands in for the kubelet, and for what the operator adds."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.launchers.machines import ADDRESSES, wait_until
from tests.ports import free_port

_ENTERING_A_CONTAINER = """
home=$1 image=$2 name=$3; shift 3; root=$home/root
mount -t overlay none -o "lowerdir=$image,upperdir=$home/upper,workdir=$home/work" "$root"
mkdir -p "$root/proc" "$root/sys" "$root/dev"
mount -t proc none "$root/proc"; mount --rbind /sys "$root/sys"; mount --rbind /dev "$root/dev"
mount -t tmpfs none "$root/dev/shm"; mount --bind /proc/sys/kernel/random/boot_id "$root/proc/sys/kernel/random/boot_id"
while [ "$1" != -- ]; do mkdir -p "$root$2"; mount --bind "$1" "$root$2"; shift 2; done; shift
hostname "$name"; exec chroot "$root" env -i -C /opt/ml "$@"
"""


def output_of(*words, **how):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=240, **how)
    assert not result.returncode, result.stderr
    return result.stdout


def setting(name, what):
    return os.environ.get(name) or pytest.skip(f"needs {what}: set {name}")


@contextmanager
def api_server(folder):
    """Yields the kubeconfig of a server on loopback that knows MPIJobs."""
    schema = setting("HVDTRAIN_TEST_MPIJOB_SCHEMA", "the MPI Operator's manifests/base/kubeflow.org_mpijobs.yaml")
    if not all(map(shutil.which, ["etcd", "kube-apiserver", "kubectl"])):
        pytest.skip("needs conda-forge's etcd, kubernetes-server and kubernetes-client")
    (clients, peers, own) = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    token = secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    output_of("openssl", "genrsa", "-out", folder / "key")
    cluster = {"server": f"https://{own}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
    }
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(config | {"current-context": "own"}))
    etcd = [f"--{flag}-client-urls=http://{clients}" for flag in ("listen", "advertise")]
    server = {
        "etcd-servers": f"http://{clients}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": own.partition(":")[2],
        "cert-dir": "certificates",
        "token-auth-file": "tokens",
        "service-account-key-file": "key",
        "service-account-signing-key-file": "key",
        "service-account-issuer": f"https://{own}",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
    }
    commands = [
        ["etcd", *etcd, f"--listen-peer-urls=http://{peers}"],
        ["kube-apiserver", *(f"--{flag}={value}" for flag, value in server.items())],
    ]
    kubectl = ["kubectl", f"--kubeconfig={kubeconfig}", f"--cache-dir={folder}/cache"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "servers.log").open("w"))
        for command in commands:
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)
        wait_until(lambda: not subprocess.run([*kubectl, "get", "ns", "default"], stderr=log).returncode, "the server")
        output_of(*kubectl, "apply", "--server-side", "-f", schema)
        # kubectl fails, and does not wait, while the schema has no status yet.
        established = [*kubectl, "wait", "--for=condition=established", "crd/mpijobs.kubeflow.org"]
        wait_until(lambda: not subprocess.run(established, stderr=log).returncode, "the schema")
        yield kubeconfig


class Pods:
    """Of a job with one worker. Each start of a container gets a new copy of the image."""

    def __init__(self, job, network, bench, folder):
        self._job = job
        self._bench = bench
        self._folder = folder
        name = job["metadata"]["name"]
        space = job["metadata"]["namespace"]
        self._places = {"Launcher": (network.a, f"{name}-launcher"), "Worker": (network.b, f"{name}-worker-0")}
        names = {machine.name: f"{host}.{name}.{space}.svc {host}" for machine, host in self._places.values()}
        self._hosts = "127.0.0.1 localhost\n" + "".join(f"{ADDRESSES[it]} {names[it]}\n" for it in names)
        for own in ("ssh", "mpi"):
            (folder / own).mkdir()
        output_of("ssh-keygen", "-q", "-t", "ecdsa", "-b", 521, "-m", "PEM", "-N", "", "-f", folder / "ssh/id_rsa")
        slots = job["spec"]["slotsPerWorker"]
        (folder / "mpi/hostfile").write_text("".join(f"{it.split()[0]} slots={slots}\n" for it in names.values()))
        for machine, _ in self._places.values():
            machine.run("pkill", "sshd")  # a pod has only the image's

    def start(self, role, image):
        machine, hostname = self._places[role]
        template = self._job["spec"]["mpiReplicaSpecs"][role]["template"]
        (container,) = template["spec"]["containers"]
        home = self._folder / secrets.token_hex(4)
        for own in ("root", "upper/etc", "work"):
            (home / own).mkdir(parents=True)
        (home / "upper/etc/hosts").write_text(self._hosts)
        mounts = [self._folder / "ssh", "/root/.ssh", *self._volumes(template, home)]
        variables = [*image.variables, "HOME=/root"]
        variables += [f"{it['name']}={_expanded(it['value'])}" for it in container.get("env", [])]
        if role == "Launcher":
            mounts += [self._folder / "mpi", "/etc/mpi"]
            operators = {"orte_keep_fqdn_hostnames": "true", "orte_default_hostfile": "/etc/mpi/hostfile"}
            operators |= {"plm_rsh_args": "-o ConnectionAttempts=10", "orte_set_default_slots": "1"}
            variables += [f"OMPI_MCA_{name}={value}" for name, value in operators.items()]
        entering = ["sh", "-ec", _ENTERING_A_CONTAINER, "sh", home, image.root, hostname, *mounts, "--", *variables]
        words = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", *entering]
        return self._bench.start(*map(str, words), *map(_expanded, container["command"]), machine=machine)

    def _volumes(self, template, home):
        volumes = {it["name"]: it for it in template["spec"]["volumes"]}
        for mount in template["spec"]["containers"][0]["volumeMounts"]:
            if folder := volumes[mount["name"]].get("hostPath"):
                yield from (folder["path"], mount["mountPath"])
            for item in volumes[mount["name"]].get("downwardAPI", {}).get("items", []):
                (home / "fields").mkdir()
                annotation = re.fullmatch(r"metadata\.annotations\['(.*)'\]", item["fieldRef"]["fieldPath"])[1]
                (home / "fields" / item["path"]).write_text(template["metadata"]["annotations"][annotation])
                yield from (home / "fields", mount["mountPath"])


class Image:
    def __init__(self):
        name = setting("HVDTRAIN_TEST_IMAGE", "the CPU image, built with buildah")
        self._container = output_of("buildah", "from", "--pull-never", name).strip()
        self.root = output_of("buildah", "mount", self._container).strip()
        self.variables = json.loads(output_of("buildah", "inspect", self._container))["OCIv1"]["config"]["Env"]

    def close(self):
        output_of("buildah", "rm", self._container)


def _expanded(text):
    assert "$" not in text.replace("$$", "")
    return text.replace("$$", "$")
