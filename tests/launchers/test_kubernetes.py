import json
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from hvdtrain.errors import InputError
from hvdtrain.launchers.kubernetes import launcher_pod
from tests.launchers.bench import TABLE, newest_step, outcome
from tests.launchers.kubernetes import Image, Pods, api_server, output_of

LAUNCH = ["launch", "--kubernetes", "--image", "example.org/hvdtrain:1"]
IN_A_BUCKET = ["--", "--data_dir", "s3://b/data", "--log_dir", "s3://b/runs/First run"]


def manifest_of(cli, *words):
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)  # as kubectl reads it
    return yaml.load(cli(*LAUNCH, "--dry_run", *words))


def container_of(job, role):
    return job["spec"]["mpiReplicaSpecs"][role]["template"]["spec"]["containers"][0]


def test_every_pod_has_its_gpus_shared_memory_and_time_to_save(cli):
    job = manifest_of(cli, "--nodes", 4, "--grace", 100, "--restarts", 5, *IN_A_BUCKET)
    replicas = job["spec"]["mpiReplicaSpecs"]
    assert {role: it["replicas"] for role, it in replicas.items()} == {"Launcher": 1, "Worker": 3}
    assert (job["spec"]["slotsPerWorker"], job["spec"]["runPolicy"]["backoffLimit"]) == (8, 5)
    for role, replica in replicas.items():
        pod = replica["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] > 100
        assert pod["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}
        requests = {"memory": "64Gi", "ephemeral-storage": "10Gi"}
        assert container_of(job, role)["resources"] == {"limits": {"nvidia.com/gpu": 8}, "requests": requests}
        assert replica["template"]["metadata"]["labels"] == {"sidecar.istio.io/inject": "false"}
    assert job["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady"
    assert container_of(job, "Launcher")["command"][-2:] == ["s3://b/runs/First run", "--device=gpu"]


@pytest.mark.parametrize(
    ("resource", "locks_memory"),
    [("vpc.amazonaws.com/efa=4", True), ("rdma/hca_shared_devices_a=1", True), ("hugepages-2Mi=1Gi", False)],
)
def test_only_a_pod_with_an_rdma_adapter_may_lock_memory(cli, resource, locks_memory):
    container = container_of(manifest_of(cli, "--nodes", 2, "--resource", resource, *IN_A_BUCKET), "Worker")
    assert ("IPC_LOCK" in container["securityContext"]["capabilities"]["add"]) == locks_memory


def test_no_request_is_above_the_users_limit(cli):
    resources = container_of(manifest_of(cli, "--resource", "memory=20Gi", *IN_A_BUCKET), "Launcher")["resources"]
    assert resources["limits"]["memory"] == "20Gi" and "memory" not in resources["requests"]


def test_an_operator_that_leaves_the_launcher_out_of_the_hosts_is_refused(monkeypatch, tmp_path):
    (hostfile := tmp_path / "hostfile").write_text("my-launcher-worker-0.my-launcher.default.svc slots=8\n")
    monkeypatch.setattr(launcher_pod, "HOSTFILE", hostfile)
    with pytest.raises(InputError, match=r"version 0\.5 or later"):
        launcher_pod.run([], host_wait=0)


@pytest.mark.parametrize("text", ["no", "1:30", "007", "1e3", "~", "$(HOME) $$", "a: b # c\n- d", "é'\"{"])
def test_a_users_text_stays_text(cli, text):
    job = manifest_of(cli, "-x", f"NOTE={text}", "--node_selector", f"pool={text}", *IN_A_BUCKET)
    assert container_of(job, "Launcher")["env"] == [{"name": "NOTE", "value": text.replace("$", "$$")}]
    assert job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["nodeSelector"] == {"pool": text}


def test_a_spot_pool_and_a_queue_reach_every_pod(cli):
    spot = ["--toleration", "cloud.google.com/gke-spot=true:NoSchedule", "--toleration", "spot"]
    job = manifest_of(cli, "--nodes", 2, "--min_np", 8, *spot, "--label", "kueue.x-k8s.io/queue-name=1", *IN_A_BUCKET)
    assert job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "1"}
    assert {"--min_np=8"} <= set(container_of(job, "Launcher")["command"])
    for replica in job["spec"]["mpiReplicaSpecs"].values():
        assert replica["template"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "1"
        assert replica["template"]["spec"]["tolerations"][1:] == [
            {"key": "cloud.google.com/gke-spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
            {"key": "spot", "operator": "Exists"},
        ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--toleration", "spot:Never", *IN_A_BUCKET], "write KEY or KEY=VALUE"),
        (["--label", "team=a b", *IN_A_BUCKET], "write NAME=VALUE"),
        (["--min_np", 9, *IN_A_BUCKET], "more than the job's 8 ranks"),
        (["--nodes", 2, "-np", 3, *IN_A_BUCKET], "cannot be shared evenly"),
        (["-x", "HOME", *IN_A_BUCKET], "for all to read"),
        (["--volume", "data", *IN_A_BUCKET], "write CLAIM:/PATH"),
        (["--volume", "a:/data", "--secret", "b:/data", *IN_A_BUCKET], "mounted twice"),
        (["--resource", "memory=9 GB", *IN_A_BUCKET], "is not an amount"),
        (["--name", "First", *IN_A_BUCKET], "must start with a letter"),
        (["--volume", "runs:/runs:ro", "--", "--log_dir", "/runs/first"], "would be lost with its pod"),
    ],
)
def test_a_job_that_could_not_work_is_not_submitted(cli, monkeypatch, words, message):
    monkeypatch.setenv("PATH", "")
    assert message in cli(*LAUNCH, *words, expect=2)


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    (home := tmp_path / "server").mkdir()
    with api_server(home) as kubeconfig, monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kubeconfig))
        patch.setenv("KUBECACHEDIR", str(home / "cache"))
        yield lambda *words, **how: output_of("kubectl", *words, **how)


@pytest.mark.long
def test_the_server_takes_the_job_and_its_pods(cli, kubectl):
    everything = ["--nodes", 2, "--name", "whole", "--service_account", "trainer", "--node_selector", "pool=on"]
    everything += ["--volume=data:/data:ro", "--volume=data:/runs", "--volume=/nvme:/scratch", "--secret=keys"]
    everything += ["--secret=file:/keys", "--resource=cpu=90", "--resource=vpc.amazonaws.com/efa=32", "-xA=1"]
    assert cli(*LAUNCH, *everything, *IN_A_BUCKET) == "Submitted MPIJob whole\n"
    stored = json.loads(kubectl("get", "mpijob", "whole", "-o", "json"))["spec"]["mpiReplicaSpecs"]
    assert stored == manifest_of(cli, *everything, *IN_A_BUCKET)["spec"]["mpiReplicaSpecs"]
    for replica in stored.values():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": replica["template"]["spec"]}
        kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
    assert "kubectl delete mpijob whole" in cli(*LAUNCH, *everything, *IN_A_BUCKET, expect=2)


@pytest.fixture
def image():
    """Ask for it before `network`, whose hosts see only the mounts that are older than they are."""
    with closing(Image()) as mounted:
        yield mounted


@pytest.mark.long
def test_its_commands_train_and_outlast_both_pods(cli, kubectl, image, network, bench, straight_run, tmp_path):
    for folder in (runs := tmp_path / "runs", pods_home := tmp_path / "pods"):
        folder.mkdir()
    (runs / "slow-steps").touch()
    (table := tmp_path / "my table.json").write_text(json.dumps(TABLE))
    words = ["--name=real", "--nodes=2", f"--volume={runs}:/runs", f"--volume={Path(__file__).parent}/brakes:/brakes"]
    words += ["-xPYTHONPATH=/brakes", "-xHVDTRAIN_TEST_BRAKES=/runs", "--", "--strategy", table, "--device=cpu"]
    cli(*LAUNCH, *words, "--log_dir=/runs/$x", "--log_samples", "--save_checkpoints_steps=10")
    pods = Pods(json.loads(kubectl("get", "mpijob", "real", "-o", "json")), network, bench, pods_home)
    run = runs / "$x"

    def evict(pod):
        psutil.Process(pod.process.pid).children(recursive=True)[1].send_signal(signal.SIGTERM)
        return pod.finish()

    assert not list(Path(image.root, "etc/ssh").glob("*key*"))
    launcher = pods.start("Launcher", image)
    worker = pods.start("Worker", image)
    launcher.wait_for_checkpoint(run)
    assert evict(worker) == 0
    launcher.wait_until(lambda: "A worker is being replaced" in launcher.output, "a saved stop")
    pods.start("Worker", image)
    launcher.wait_for_checkpoint(run, after=newest_step(run))
    assert evict(launcher) == 75
    (runs / "slow-steps").unlink()
    assert pods.start("Launcher", image).finish() == 0
    assert outcome(run) == outcome(straight_run)
