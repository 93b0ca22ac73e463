"""What the real services do and the test servers do not. A proxy adds each quirk."""

import itertools
import json
import os
import stat
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from hvdtrain.errors import HvdtrainError
from hvdtrain.locations import cache_dir, user_path
from hvdtrain.runs.checkpoint import TENSORS, Checkpoint, RunState
from hvdtrain.runs.mirrored_folder import MirroredFolder
from hvdtrain.stores.client import Damaged, Refused
from hvdtrain.stores.lease import LEASE, Lease, read_lease
from hvdtrain.stores.transfers import fetch
from tests.launchers.machines import wait_until
from tests.stores import servers

CONTENT = os.urandom(3 << 20)
only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
only_gcs = pytest.mark.parametrize("store", ["gs"], indirect=True)


@pytest.fixture
def job(monkeypatch, tmp_path):
    """Claims a run folder from a new, empty disk."""
    disks = itertools.count()
    claimed = []

    def claim(address):
        monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / f"disk-{next(disks)}"))
        folder = MirroredFolder(address)
        claimed.append((folder, folder.claim()))
        return folder

    yield claim
    for folder, lock in claimed:
        folder.hand_over()
        lock.release()


def save(folder, step):
    state = RunState(0.0, {}, {}, {}, 1, [1], step=step)
    folder.checkpoints.add(Checkpoint(state, {"model/w": np.full(1000, step, np.float32)}, ""), keep=2)


def save_and_leave(folder, *steps):
    for step in steps:
        save(folder, step)
    folder.deliver(lambda: None)
    folder.hand_over()


def resumed_step(folder):
    return folder.checkpoints.newest_whole()[0].state.step


@only_gcs
def test_a_checkpoint_arrives_over_a_slow_link(bucket, proxy, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_STORE_PATIENCE", "0.1")
    sizes = []
    proxy.bytes_a_second = 2e6
    proxy.meddle = lambda request: sizes.append(len(request.body))
    (bucket / "tensors").write_bytes(CONTENT * 6)
    assert max(sizes) == 8 << 20 and (bucket / "tensors").read_bytes() == CONTENT * 6


@only_s3
@pytest.mark.parametrize("quirk", [servers.ceph, servers.strict_etags, servers.directory_bucket])
def test_a_run_resumes_on_other_s3_servers(bucket, proxy, job, quirk):
    proxy.meddle = quirk
    save_and_leave(job(bucket), 10)
    assert read_lease(bucket)["released"]
    assert resumed_step(job(bucket)) == 10


def test_a_run_resumes_under_a_policy_for_its_folder(bucket, proxy, job):
    proxy.meddle = servers.policy_for(bucket)
    assert not bucket.exists()
    save_and_leave(job(bucket), 10)
    assert bucket.exists() and not bucket.is_file() and resumed_step(job(bucket)) == 10
    with pytest.raises(FileNotFoundError):
        (bucket / "absent").read_bytes()
    with pytest.raises(Refused):
        (bucket.parent / "anothers").exists()


@only_s3
def test_a_write_that_was_refused_is_no_renewal_and_one_whose_answer_was_lost_is(bucket, proxy, tmp_path):
    lease = Lease(bucket, tmp_path)
    proxy.meddle = lambda request: "unmatched" if request.headers["If-Match"] else None
    with pytest.raises(Refused, match="honours If-Match"):
        lease._renew()
    faults = iter(["lose"])
    proxy.meddle = lambda request: next(faults, None) if request.command == "PUT" else None
    lease.release()
    assert read_lease(bucket)["released"]


@pytest.mark.parametrize("faults", [["spoil"], ["cut", "spoil"]], ids=str)
def test_a_download_that_fails_the_stores_checksum_is_made_again(bucket, proxy, tmp_path, faults):
    (source := bucket / "log").write_bytes(CONTENT)
    left = iter(faults)
    proxy.meddle = lambda request: next(left, None) if request.downloads("log") else None
    fetch(source, source.entry(), tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == CONTENT and next(left, None) is None


@pytest.mark.parametrize("length", [1000, len(CONTENT)])
def test_what_a_killed_download_left_of_another_version_is_dropped(bucket, proxy, tmp_path, length):
    (source := bucket / "log").write_bytes(CONTENT)
    (tmp_path / ".log.partial").write_bytes(bytes(length))
    fetch(source, source.entry(), tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == CONTENT


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_line_that_spoils_downloads_costs_no_checkpoint(bucket, proxy, job, monkeypatch, has_checksum):
    if not has_checksum and bucket.parts[0] == "gs:":
        pytest.skip("every object there has a checksum")
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_supported" if has_checksum else "when_required")
    save_and_leave(job(bucket), 10, 20)
    before = (bucket / "checkpoints").objects()
    proxy.meddle = lambda request: "spoil" if request.downloads(f"20/{TENSORS}") else None
    with pytest.raises(Damaged if has_checksum else HvdtrainError, match="this host's memory"):
        job(bucket)
    assert (bucket / "checkpoints").objects() == before


@only_s3
def test_a_checkpoint_that_is_damaged_in_the_store_gives_way_to_the_one_before(bucket, job):
    save_and_leave(job(bucket), 10, 20)
    (bucket / "checkpoints/step-00000020" / TENSORS).write_bytes(b"overwritten")
    assert resumed_step(job(bucket)) == 10


@pytest.mark.slow
@only_s3
def test_a_job_whose_uploads_never_arrive_fails_although_the_store_answers(bucket, proxy, job, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_STORE_PATIENCE", "0.1")
    monkeypatch.setenv("HVDTRAIN_LEASE_SECONDS", "600")
    monkeypatch.setattr("hvdtrain.runs.mirrored_folder._POLL_SECONDS", 0.1)
    proxy.meddle = lambda request: "throttle" if request.uploads(TENSORS) else None
    save(folder := job(bucket), 10)
    folder.write_summary({})
    wait_until(lambda: folder._failure, "the failure")
    with pytest.raises(HvdtrainError, match="has not reached"):
        folder.raise_if_failed()


def test_a_versioned_bucket_keeps_one_lease(store, bucket, tmp_path):
    folder = user_path(f"{bucket.parts[0]}//versioned/run")
    if bucket.parts[0] == "s3:":
        import boto3

        (s3 := boto3.Session().client("s3")).create_bucket(Bucket="versioned")
        s3.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})

        def versions():
            return [it["Key"] for it in s3.list_object_versions(Bucket="versioned")["Versions"]]
    else:
        from google.cloud import storage

        (versioned := storage.Client(project="tests").bucket("versioned")).versioning_enabled = True
        versioned.create()

        def versions():
            return [it.name for it in versioned.list_blobs(versions=True)]

    for content in (b"first", b"second"):
        (folder / "summary.json").write_bytes(content)
    lease = Lease(folder, tmp_path)
    for _ in range(3):
        lease._renew()
    lease.release()
    assert sorted(versions()) == [f"run/{LEASE}", "run/summary.json", "run/summary.json"]
    assert read_lease(folder)["released"]


@only_s3
def test_a_failed_renewal_of_aws_credentials_is_tried_again(bucket, monkeypatch, tmp_path):
    keys = dict(zip(("AccessKeyId", "SecretAccessKey"), servers.KEYS.values(), strict=True))
    soon = "time.strftime('%FT%TZ', time.gmtime(time.time() + 300))"  # so that each request renews them
    (helper := tmp_path / "helper.py").write_text(
        f"import json, pathlib, sys, time\n"
        f"if (down := pathlib.Path({str(tmp_path / 'down')!r})).exists(): sys.exit(down.unlink() or 'no answer')\n"
        f"print(json.dumps({keys} | {{'Version': 1, 'Expiration': {soon}}}))"
    )
    (config := tmp_path / "config").write_text(f"[default]\ncredential_process = {sys.executable} {helper}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    for name in servers.KEYS:
        monkeypatch.delenv(name)
    (bucket / "log").write_bytes(b"log")
    (tmp_path / "down").touch()
    assert (bucket / "log").read_bytes() == b"log" and not (tmp_path / "down").exists()


@only_gcs
def test_a_failed_renewal_of_a_google_token_is_tried_again_if_one_has_worked(bucket, monkeypatch):
    from google.oauth2.credentials import Credentials

    from hvdtrain.stores import gcs

    statuses = [400, 200, 400, 200]

    class Tokens(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": "made-up", "expires_in": 1}).encode())

    with HTTPServer(("127.0.0.1", 0), Tokens) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        user = Credentials(None, "made-up", token_uri=address, client_id="made-up", client_secret="made-up")
        client = gcs.GoogleClient("tests", user)
        monkeypatch.setattr(gcs, "GoogleClient", lambda project: client)
        with pytest.raises(Refused):
            bucket.is_dir()
        assert [bucket.is_dir(), bucket.is_dir(), statuses] == [False, False, []]
        server.shutdown()


@only_s3
def test_copies_of_a_bucket_are_their_owners_alone(bucket, job, tmp_path):
    (source := bucket / "data/shard").write_bytes(b"private")
    fetch(source, source.entry(), tmp_path / "shard")
    folder = job(bucket / "run")
    assert folder.path.is_relative_to(cache_dir())
    assert [stat.S_IMODE(it.stat().st_mode) for it in (tmp_path / "shard", folder.path)] == [0o600, 0o700]
