"""Transfers and the lease, against real servers."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.locations import user_path
from hvdtrain.stores.client import Changed, Unreachable
from hvdtrain.stores.lease import LEASE, Lease
from hvdtrain.stores.transfers import fetch

CONTENT = os.urandom(5 << 20)


@pytest.mark.parametrize("typed", ["s3://b/runs/x", "S3://b/runs/x/", " s3://b//runs/x", "s3:/b/runs/./x"])
def test_an_address_as_people_type_it(typed):
    assert str(user_path(typed) / "summary.json") == "s3://b/runs/x/summary.json"


@pytest.mark.parametrize("typed", ["s3://", "gs:", "s3://b/../x", "s3://key:secret@b/x"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(InputError, match="expected an address"):
        user_path(typed)


def test_a_download_goes_on_where_it_broke_and_through_throttling(bucket, proxy, tmp_path):
    (source := bucket / "shard").write_bytes(CONTENT)
    entry = source.entry()
    faults = iter(["cut", "throttle", "throttle", "throttle", "cut"])
    proxy.requests.clear()
    proxy.meddle = lambda request: next(faults, None)
    fetch(source, entry, tmp_path / "shard")
    assert (tmp_path / "shard").read_bytes() == CONTENT
    *_, last_range = filter(None, (wanted for _, _, wanted in proxy.requests))
    assert proxy.requests[0][2] is None and int(last_range[6:-1]) >= len(CONTENT) // 2


def test_of_many_who_want_a_file_one_downloads_it(bucket, proxy, tmp_path):
    (source := bucket / "shard").write_bytes(CONTENT)
    entry = source.entry()
    proxy.requests.clear()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: fetch(source, entry, tmp_path / "own/shard"), range(8)))
    assert len(proxy.requests) == 1
    assert [file.read_bytes() for file in (tmp_path / "own").iterdir()] == [CONTENT]


def test_halves_of_two_versions_are_never_joined(bucket, tmp_path):
    (source := bucket / "shard").write_bytes(b"old content")
    entry = source.entry()
    source.write_bytes(b"new content")
    with pytest.raises(Changed):
        fetch(source, entry, tmp_path / "shard")
    assert not (tmp_path / "shard").exists()


def test_patience_ends_and_a_refusal_is_not_retried(bucket, proxy, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_STORE_PATIENCE", "0.3")
    proxy.meddle = lambda request: "throttle"
    with pytest.raises(Unreachable, match="has not answered"):
        bucket.is_dir()
    proxy.requests.clear()
    proxy.meddle = lambda request: "refuse"
    with pytest.raises(InputError, match=r"(?i)credentials"):
        bucket.is_dir()
    assert len(proxy.requests) == 1


def test_a_mistyped_bucket_is_named(bucket, cli):
    address = f"{bucket.parts[0]}//no-such-bucket"
    assert address in cli("status", f"{address}/run", expect=2)


@pytest.fixture
def seats(tmp_path):
    def seat(numbers=itertools.count()):  # noqa: B008
        (folder := tmp_path / f"seat-{next(numbers)}").mkdir()
        return folder

    return seat


def test_of_jobs_that_start_at_once_one_gets_the_lease(bucket, seats):
    def attempt(seat):
        try:
            return Lease(bucket, seat)
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(attempt, [seats() for _ in range(6)]))
    (holder,) = [it for it in outcomes if isinstance(it, Lease)]
    assert sum("another job" in it for it in outcomes if it is not holder) == 5
    holder.release()
    Lease(bucket, seats()).release()


def test_a_job_that_was_frozen_finds_its_lease_taken_and_writes_nothing(bucket, seats, tmp_path):
    frozen = Lease(bucket, seats())
    with frozen._renewing:
        time.sleep(0.1)
        successor = Lease(bucket, seats())
    (file := tmp_path / "late").write_text("late")
    with pytest.raises(HvdtrainError, match="taken over by another job"):
        (bucket / "late").upload(file, frozen.confirm)
    successor.release()
    assert [*bucket.objects()] == [LEASE]
