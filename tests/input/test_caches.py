"""Wherever images are kept and whoever cuts them, the pixels are the same."""

import io
import os
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hvdtrain import HvdtrainError, InputError
from hvdtrain.cluster.memory import usable_memory
from hvdtrain.datasets.shards.records import RecordReader
from hvdtrain.input import loader
from hvdtrain.input.augmentation.crops import Crop
from hvdtrain.input.batch_memory import BatchMemory
from hvdtrain.input.caches import device as device_cache
from hvdtrain.input.caches.device import DeviceCache
from hvdtrain.input.caches.host import HostCache
from hvdtrain.input.caches.slots import NO_SLOT, Slots
from hvdtrain.input.decoding import decode_flawless, draw_crop, shrinks_for
from hvdtrain.input.shared_memory import SharedFile
from tests.input.test_batches import DAMAGE, smooth_picture, write_records
from tests.input.test_decoding import ENCODINGS, spans
from tests.jobs import jpeg_of, small_table
from tests.replicas import replica_for

SIDES = st.integers(1, 40)
FLIPS = st.integers(0, 3)
# 8 px is small enough for the decoder to shrink some windows.
_FIRST = {"image_size": 8, "flip_vertical": True, "repeats": 2, "sampling": "balanced"}
_SECOND = {"random_erasing": 0.5, "three_augment": True, "randaugment": "rand-m9-mstd0.5-inc1"}  # only the host can
TABLE = small_table(phases=[small_table()["phases"][0] | _FIRST, small_table()["phases"][1] | _SECOND])


def one_crop(rows, columns, size, flip, encoding):
    """Of noise, in which any other pixel would show."""
    (image_height, top, height) = rows
    (image_width, left, width) = columns
    noise = np.random.default_rng(top).integers(0, 256, (image_height, image_width, 3), np.uint8)
    Image.fromarray(noise).convert(encoding[0]).save(file := io.BytesIO(), "JPEG", **encoding[1])
    slots = Slots(np.array([[image_height, image_width]]), [size], budget=np.inf)
    shrinks = shrinks_for(np.array([[height, width]]), size)
    slot = [int(it[0]) for it in slots.of(np.array([0]), shrinks)]
    crop = Crop(*slot, int(shrinks[0]), flip, image_width, top, left, height, width)
    draw_crop(file.getvalue(), crop.window, crop.shrink, flip, expected := np.zeros((*size, 3), np.uint8))
    return file.getvalue(), slots, crop, expected


@settings(max_examples=300)
@given(spans(), spans(), st.tuples(SIDES, SIDES), FLIPS, st.sampled_from(ENCODINGS))
def test_any_crop_from_the_hosts_cache_is_the_decoders(rows, columns, size, flip, encoding):
    jpeg, slots, crop, expected = one_crop(rows, columns, size, flip, encoding)
    cache = HostCache(SharedFile(), slots.offsets.size)
    (first, again) = np.zeros((2, 1, *size, 3), np.uint8)
    assert cache.draw_crops(np.array([crop]), first).tolist() == [0]
    loader._from_jpeg(jpeg, cache, crop, first[0])
    np.testing.assert_array_equal(first[0], expected)
    if crop.offset != NO_SLOT:
        assert cache.draw_crops(np.array([crop]), again).size == 0
        np.testing.assert_array_equal(again[0], expected)


@given(spans(), spans(), st.tuples(SIDES, SIDES), FLIPS, st.sampled_from(ENCODINGS))
def test_any_crop_on_the_device_is_the_decoders(rows, columns, size, flip, encoding):
    jpeg, slots, crop, expected = one_crop(rows, columns, size, flip, encoding)
    if crop.offset == NO_SLOT:
        assert not slots.hold_all
        return
    pixels = np.concatenate([np.zeros(crop.offset, np.uint8), decode_flawless(jpeg, crop.shrink).ravel()])
    taps = [device_cache._taps(200, side, axis) for axis, side in enumerate(size)]
    found = device_cache._crop_and_resize(pixels.reshape(-1, 3), tf.constant([crop], tf.int64), *taps)
    np.testing.assert_array_equal(found[0], expected)


def images_of(replica, steps=range(18)):
    with closing(replica.batches(steps)) as batches:
        return [next(batches).inputs.numpy().tobytes() for _ in steps]


@pytest.fixture(scope="module")
def uncached(tiny_data):
    return images_of(replica_for(TABLE, tiny_data, cache_gb=0))


@pytest.mark.parametrize(
    "options",
    [{"cache_gb": 1}, {"cache_gb": 3e-4}, {"cache_gb": 1, "input_workers": 2}, {"cache_gb": 0, "device_cache_gb": 1}],
    ids=str,
)
def test_batches_are_the_same(tiny_data, uncached, options):
    replica = replica_for(TABLE, tiny_data, **options)
    resources = replica.resources
    slots = resources.device_caches[0].slots if "device_cache_gb" in options else resources.host_slots[0]
    assert slots.hold_all == (options["cache_gb"] != 3e-4) and slots.share > 0.2
    assert images_of(replica) == uncached


def test_kept_images_are_not_read_again(tiny_data, monkeypatch):
    table = small_table(every_phase={"data_dir": "24", "crop_area": 1})  # each image is then wanted at one scale
    replica = replica_for(table, tiny_data, cache_gb=1)
    images_of(replica, range(5))
    first = replica.evaluator.evaluate(replica.learner.state.for_inference).summary()
    monkeypatch.delattr(RecordReader, "_read_image")
    assert len(images_of(replica, range(5, 10))) == 5
    assert replica.evaluator.evaluate(replica.learner.state.for_inference).summary() == first


def test_evaluation_keeps_what_fits_and_gives_the_same(tiny_data):
    data = replica_for(small_table(), tiny_data, cache_gb=3e-5).evaluator.data
    first, second = ([it.inputs.numpy().tobytes() for it in data.read(data.batches, 1, "/CPU:0")] for _ in range(2))
    assert first == second
    assert 0 < sum(images.nbytes for images in data._kept.values()) <= 30_000


def test_a_sets_cache_is_let_go_when_its_phases_are_over(tmp_path):
    for folder in ("a", "b"):
        write_records(tmp_path / folder, [jpeg_of(smooth_picture(32, 32, seed)) for seed in range(4)])
    phases = [{"epoch": [2 * n, 2 * n + 2], "data_dir": folder} for n, folder in enumerate("ab")]
    table = small_table(ranks=1, phases=phases, every_phase={"lr": 1, "batch_size": 4, "image_size": 20})
    replica = replica_for(table, tmp_path, cache_gb=2e-5)  # room for one of the two
    assert [slots.hold_all for slots in replica.resources.host_slots.values()] == [True, True]
    link = replica.resources.host_caches[0].file.invitation()
    images_of(replica, range(4))
    assert list(replica.resources.host_caches) == [1] and SharedFile.join(link) is None


@pytest.mark.parametrize("options", [{"cache_gb": 1, "input_workers": 1}, {"device_cache_gb": 1}], ids=str)
def test_damage_is_still_named(tmp_path, options):
    jpegs = [jpeg_of(smooth_picture(64, 64, seed)) for seed in range(4)]
    write_records(tmp_path / "24", [*jpegs[:3], DAMAGE["table"](jpegs[3])])
    phases = [{"epoch": [0, 2], "lr": 1, "batch_size": 4, "image_size": 40}]
    with pytest.raises(InputError, match=r"train-00000-of-00001, offset [1-9]"):
        images_of(replica_for(small_table(ranks=1, phases=phases), tmp_path, **options), range(1))


def test_a_device_that_would_give_other_pixels_is_not_used(tiny_data, monkeypatch):
    crop = DeviceCache.crop
    monkeypatch.setattr(DeviceCache, "crop", lambda *arguments: crop(*arguments) // 2)
    assert not replica_for(TABLE, tiny_data, device_cache_gb=1).resources.device_caches


def test_workers_outlast_stop_signals_and_a_killed_one_is_an_error(tiny_data):
    phases = [{"epoch": [0, 50], "lr": 1, "batch_size": 5, "image_size": 12}]
    replica = replica_for(small_table(phases=phases), tiny_data, input_workers=1)
    before = psutil.Process().children()
    with closing(replica.batches(range(250))) as batches:
        (worker,) = set(psutil.Process().children()) - set(before)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            worker.send_signal(number)
        assert len([next(batches) for _ in range(20)]) == 20
        worker.kill()
        with pytest.raises(HvdtrainError, match="an input worker has died"):
            [next(batches) for _ in range(20)]


def test_batch_memory_is_reused_only_once_nothing_refers_to_it():
    memory = BatchMemory(10, None)
    first, array = memory.lend((2, 5))
    row = array[1]
    del array
    assert memory.lend((2, 5))[0] != first
    del row
    assert memory.lend((2, 5))[0] == first


def test_half_an_image_is_never_marked_as_kept(monkeypatch):
    cache = HostCache(SharedFile(), 1)
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, bytes(data)[:100], at))
    cache.fill(0, 0, np.ones((8, 8, 3), np.uint8))
    assert cache.draw_crops(np.array([[0, 0, 1, 0, 8, 0, 0, 8, 8]]), np.zeros((1, 8, 8, 3), np.uint8)).tolist() == [0]


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 5000, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/", {"memory.max": 5000}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_containers_or_a_schedulers_memory_limit_counts(tmp_path, groups, limits):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{it}": limits[it] for it in limits}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == 5000
