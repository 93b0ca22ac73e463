import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.atomic import write_atomically
from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.labels import imagenet_synsets, settle_classes
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.errors import InputError
from tests.datasets import writers
from tests.datasets.test_images import ODD_IMAGES, solid, with_orientation
from tests.datasets.writers import LABELS, WNIDS, class_shown, picture, read_files, write_records

VERSION_1 = Path(__file__).parents[1] / "formats" / "prepared-v1"


def examples(labels):
    return [{"image/encoded": picture(0), "image/class/label": label} for label in labels]


@pytest.mark.parametrize("write", [writers.inception, writers.inception_in_folders, writers.tfds])
def test_foreign_records_open_in_place(tmp_path, write):
    write(tmp_path / "160")
    before = read_files(tmp_path)
    for name, labels in LABELS.items():
        split = open_split(tmp_path, "160", name)
        assert split.class_names == tuple(WNIDS)
        assert list(split.labels) == labels[::2] + labels[1::2]
        assert split.sizes.tolist() == [[40, 48]] * split.count
        order = np.random.default_rng(0).permutation(split.count)
        assert list(map(class_shown, split.read(order))) == list(split.labels[order])
        assert split.locate(split.count // 2) == f"{split.shards[1]}, offset 0"
    assert read_files(tmp_path) == before


def test_odd_records_come_out_as_jpegs_that_tensorflow_crops_rightly(tmp_path):
    import tensorflow as tf

    images = [encoded for encoded, _ in ODD_IMAGES.values()] + [with_orientation(solid("RGB", "red"), 6)]
    write_records(tmp_path / "train-00000-of-00001", [{"image": image, "label": 0} for image in images])
    split = open_split(tmp_path, ".", "train")
    for original, jpeg, size in zip(images, split.read(np.arange(split.count)), split.sizes, strict=True):
        decoded = tf.io.decode_and_crop_jpeg(jpeg, [0, 0, *size], channels=3).numpy()
        np.testing.assert_allclose(decoded.astype(int), decode_rgb(original), atol=4)


@pytest.mark.parametrize(
    ("labels", "flag", "base", "classes"),
    [
        ([0, 5], None, 0, 6),
        ([1, 2, 3], None, 1, 3),
        ([7, 1000], None, 1, 1000),
        ([3, 7], 0, 0, 8),
        ([3, 7], 1, 1, 7),
        ({66: 65, 971: 970}, None, 1, 1000),
        ({65: 65, 970: 970}, None, 0, 1000),
        ({1: 1, 2: 2}, None, 0, 1000),
        ({1: 0, 2: 1}, None, 1, 2),
        ({1: 1, 2: 500}, None, 1, 2),
    ],
)
def test_the_label_base(labels, flag, base, classes):
    """A dict gives each label the synset at that position in ImageNet."""
    synsets = {label: imagenet_synsets()[labels[label]] if isinstance(labels, dict) else "" for label in labels}
    settled = settle_classes("here", {"train": synsets}, flag)
    assert (settled.base, len(settled.names)) == (base, classes)
    assert all(settled.names[label - base] == synset for label, synset in synsets.items() if synset)


@pytest.mark.parametrize("labels", [[3, 7], [1, 3], [1], range(1, 1000)])
def test_an_ambiguous_label_base_names_the_flag(labels):
    with pytest.raises(InputError, match="Give --label_base 0 or --label_base 1"):
        settle_classes("here", {"train": dict.fromkeys(labels, "")}, None)


def test_a_label_base_that_the_records_contradict_is_refused(tmp_path):
    write_records(tmp_path / "train-00000-of-00001", examples([0, 1]))
    with pytest.raises(InputError, match="holds the label 0, so labels cannot start at 1"):
        open_split(tmp_path, "", "train", label_base=1)


@pytest.mark.parametrize("validation", [{1: "b"}, {3: "b"}])
def test_splits_with_different_label_maps_are_refused(validation):
    with pytest.raises(InputError, match="with one label map"):
        settle_classes("here", {"train": {1: "a", 2: "b"}, "validation": validation}, None)


def test_the_label_base_is_settled_for_the_whole_folder(tmp_path):
    write_records(tmp_path / "train-00000-of-00001", examples([0, 1, 2, 3]))
    write_records(tmp_path / "validation-00000-of-00001", examples([1, 2]))
    split = open_split(tmp_path, "", "validation")
    assert (list(split.labels), len(split.class_names)) == ([1, 2], 4)


def test_the_index_is_made_once_and_again_after_a_change_or_damage(tmp_path, index_cache, capsys):
    shard = write_records(tmp_path / "a" / "train-00000-of-00001", examples([0, 1, 2]))
    ticks = []
    first = open_split(tmp_path, "a", "train", on_progress=lambda: ticks.append(1))
    open_split(tmp_path, "a", "train")
    assert ticks
    assert capsys.readouterr().err.count("Indexing") == 1

    write_atomically(next(index_cache.rglob("index-train.bin")), bytes(99))
    assert list(open_split(tmp_path, "a", "train").labels) == [0, 1, 2]
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copy)
    assert open_split(tmp_path, "copy", "train").fingerprint == first.fingerprint

    write_records(shard, examples([0, 2, 1]))
    changed = open_split(tmp_path, "a", "train")
    assert list(changed.labels) == [0, 2, 1]
    assert changed.fingerprint != first.fingerprint
    with pytest.raises(InputError, match="the record is not the one that was indexed"):
        first.read(np.array([1]))


def test_many_processes_index_once_and_read_more_shards_than_they_may_open(tmp_path):
    shard = write_records(tmp_path / "one", examples([0, 1])).read_bytes()
    writers.write_files(tmp_path, {f"train-{number:05}-of-01024": shard for number in range(1024)})
    script = """
import resource, sys, numpy, pathlib
from hvdtrain.datasets.shards.splits import open_split
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
split = open_split(pathlib.Path(sys.argv[1]), "", "train")
print(len(split.read(numpy.arange(split.count))), len([open(sys.executable) for _ in range(100)]))
"""

    def run(_):
        return subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    assert [result.stdout for result in results] == ["2048 100\n"] * 4
    assert sum("Indexing" in result.stderr for result in results) == 1


def test_threads_read_the_same_as_one(tmp_path):
    writers.inception(tmp_path)
    split = open_split(tmp_path, "", "train")
    order = np.random.default_rng(0).integers(0, 12, (64, 20))
    with ThreadPoolExecutor(8) as pool:
        assert [list(map(class_shown, jpegs)) for jpegs in pool.map(split.read, order)] == split.labels[order].tolist()


@pytest.mark.parametrize(
    ("data_dir", "folder", "prefix", "message"),
    [
        (VERSION_1, "160", "train", "160: does not exist. .* holds 16, manifest.json"),
        (VERSION_1, ".", "train", "has no shards such as train-00000-of-01024. It holds 16, manifest.json"),
        (VERSION_1, "16", "other", "has no 'other' split, only train, validation"),
        (Path("s3a://bucket/imagenet"), "160", "train", "^s3a://bucket/imagenet: .*only at s3:// or gs://.*mount-s3"),
        (Path("s3://bucket/imagenet").absolute(), "160", "train", "^s3://bucket/imagenet: "),
    ],
)
def test_a_wrong_place_says_what_is_there(data_dir, folder, prefix, message):
    with pytest.raises(InputError, match=message):
        open_split(data_dir, folder, prefix)


def test_a_set_written_by_version_1_still_opens(inspect):
    split = open_split(VERSION_1, "16", "train")
    assert split.class_names == tuple(WNIDS)
    assert list(map(class_shown, split.read(np.arange(12)))) == list(split.labels)
    assert split.fingerprint == "b8ce232b508da03869adc412c30611f40a755e2b660b177581a88d773d20e42a"
    assert inspect(VERSION_1, "--verify")["splits"] == {"train": 12, "validation": 4}


@pytest.mark.parametrize("name", ["manifest.json", "16/index.json"])
def test_a_later_version_is_refused(tmp_path, refusal, name):
    path = shutil.copytree(VERSION_1, tmp_path / "set") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 9}))
    assert "has version 9" in refusal("inspect", tmp_path / "set")
