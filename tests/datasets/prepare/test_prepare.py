import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

from hvdtrain.cli import main
from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.locks import locked_folder
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.errors import InputError
from tests.datasets import writers
from tests.datasets.writers import WNIDS, class_shown, encode, photo, picture, pixels, read_files, tar_of, write_files

HVDTRAIN = [sys.executable, "-m", "hvdtrain"]


@pytest.fixture(scope="module")
def ordered_tar(tmp_path_factory):
    """1,500 different pictures in class order."""
    noise = np.random.default_rng(0).integers(0, 20, (1500, 40, 48, 3), np.uint8)
    files = {f"train/{WNIDS[n // 500]}/{n}.jpg": encode(pixels(n // 500) + noise[n]) for n in range(1500)}
    return write_files(tmp_path_factory.mktemp("ordered"), {"set.tgz": tar_of(files, "gz")}) / "set.tgz"


@pytest.fixture(scope="module")
def reference(ordered_tar):
    prepare(ordered_tar, ordered_tar.parent / "reference", [16, 32], workers=1)
    return ordered_tar.parent / "reference"


@pytest.fixture
def small_set(tmp_path):
    writers.class_folders(tmp_path / "source")
    return tmp_path / "source"


def mpirun(ranks, *words):
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks), *HVDTRAIN, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_tensorflow_reads_the_shards_with_inception_keys(reference):
    import tensorflow as tf

    kinds = {"image/encoded": tf.string, "image/class/synset": tf.string, "image/class/label": tf.int64}
    spec = {key: tf.io.FixedLenFeature([], kind) for key, kind in (kinds | {"image/height": tf.int64}).items()}
    shards = sorted(map(str, reference.glob("16/train*")))
    (parsed,) = (tf.io.parse_example(batch, spec) for batch in tf.data.TFRecordDataset(shards).batch(2000))
    labels = parsed["image/class/label"].numpy() - 1
    assert [Path(shard).name for shard in shards] == ["train-00000-of-00002", "train-00001-of-00002"]
    assert [class_shown(jpeg) for jpeg in parsed["image/encoded"].numpy()] == list(labels)
    assert [synset.decode() for synset in parsed["image/class/synset"].numpy()] == [WNIDS[label] for label in labels]
    assert set(parsed["image/height"].numpy()) == {16}


def test_a_class_ordered_tar_is_shuffled_alike_in_every_size(reference, inspect):
    for window in open_split(reference, "16", "train").labels.reshape(10, 150):
        assert np.bincount(window).min() > 30
    small, large = (inspect(reference / size, "--list", "train")["samples"] for size in ("16", "32"))
    assert small == large
    assert len({sample["name"] for sample in small}) == 1500


def test_the_bytes_do_not_depend_on_the_workers(ordered_tar, reference, tmp_path):
    prepare(ordered_tar, tmp_path, [32, 16], workers=3)
    assert read_files(tmp_path) == read_files(reference)


@pytest.mark.ranks
def test_the_bytes_do_not_depend_on_mpi_ranks(ordered_tar, reference, tmp_path):
    result = mpirun(3, "prepare", ordered_tar, tmp_path, "--sizes", "16,32")
    assert (result.returncode, result.stdout.count("1,500 train images")) == (0, 1), result.stderr
    assert read_files(tmp_path) == read_files(reference)


@pytest.mark.ranks
def test_bad_input_under_mpirun_ends_every_rank_with_one_message(tmp_path):
    result = mpirun(2, "prepare", tmp_path / "nothing", tmp_path / "out")
    assert (result.returncode, result.stderr.count("nothing: does not exist")) == (2, 1)


def test_a_killed_run_leaves_no_workers_and_continues(ordered_tar, reference, tmp_path):
    process = psutil.Popen([*HVDTRAIN, "prepare", ordered_tar, tmp_path, "--sizes", "16,32", "--workers", "2"])
    first_chunk = tmp_path / ".preparing" / "0.json"
    while not first_chunk.exists():
        assert process.poll() is None
        time.sleep(0.001)
    workers = process.children()
    process.kill()
    process.wait()
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    with pytest.raises(InputError, match="is not fully prepared"):
        open_split(tmp_path, "16", "train")
    stamp = first_chunk.stat().st_mtime_ns
    stamps = []

    def run_tasks(function, tasks, on_done):
        results = list(map(function, tasks))
        stamps.append(first_chunk.stat().st_mtime_ns)
        return results

    prepare(ordered_tar, tmp_path, [16, 32], run_tasks=run_tasks)
    assert set(stamps) == {stamp}
    assert read_files(tmp_path) == read_files(reference)


@pytest.mark.parametrize("sizes_before", [[16, 32], [8, 16]])
def test_a_run_stopped_among_the_shards_continues_or_starts_anew(ordered_tar, reference, tmp_path, sizes_before):
    def stop_midway(function, tasks, on_done):
        if function.__name__ == "write_shard":
            function(tasks[0]), function(tasks[1])
            raise KeyboardInterrupt
        return list(map(function, tasks))

    with pytest.raises(KeyboardInterrupt):
        prepare(ordered_tar, tmp_path, sizes_before, seed=int(8 in sizes_before), run_tasks=stop_midway)
    prepare(ordered_tar, tmp_path, [16, 32], workers=1)
    assert read_files(tmp_path) == read_files(reference)


def test_a_finished_set_is_left_alone_repaired_or_replaced_on_request(small_set, tmp_path):
    out = tmp_path / "out"
    prepare(small_set, out, [16])
    whole = read_files(out)
    shard = out / "16" / "train-00000-of-00001"
    stamp = shard.stat().st_mtime_ns
    prepare(small_set, out, [16])
    assert shard.stat().st_mtime_ns == stamp

    shard.unlink()
    prepare(small_set, out, [16])
    assert read_files(out) == whole

    write_files(tmp_path, {f"source/train/{WNIDS[0]}/new.jpg": picture(0), "out/16/notes.txt": "mine"})
    with pytest.raises(InputError, match="--overwrite"):
        prepare(small_set, out, [16])
    assert prepare(small_set, out, [24], overwrite=True).splits["train"] == 13
    assert read_files(out / "16") == {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["16/train-00000-of-00001", "manifest.json"])
def test_files_of_others_are_never_replaced(small_set, tmp_path, name):
    out = write_files(tmp_path / "out", {name: "{}"})
    with pytest.raises(InputError, match="was not written by `hvdtrain prepare`"):
        prepare(small_set, out, [16], overwrite=True)
    assert (out / name).read_text() == "{}"


def test_unreadable_files_are_listed_and_too_many_fail(small_set, tmp_path, refusal):
    folder = small_set / "train" / WNIDS[1]
    write_files(folder, {"cut.jpg": picture(1)[:-8], "empty.png": b"", "page.jpg": "<html>"})
    (folder / "gone.jpg").symlink_to("nowhere")

    assert "4 of 16 train images cannot be read, more than the 1%" in refusal("prepare", small_set, tmp_path / "out")
    manifest = prepare(small_set, tmp_path / "out", max_skipped=0.25)

    assert manifest.splits == {"train": 12, "validation": 4}
    causes = ["cut.jpg: is a damaged", "empty.png: is empty", "gone.jpg: cannot be read", "page.jpg: is not an image"]
    assert all(cause in message for cause, message in zip(causes, manifest.skipped, strict=True))


def test_files_that_failed_a_run_are_tried_again(small_set, tmp_path):
    image = sorted(small_set.glob("val/*/*"))[0]
    sound = image.read_bytes()
    image.write_bytes(bytes(len(sound)))
    with pytest.raises(InputError, match="1 of 4 validation images cannot be read"):
        prepare(small_set, tmp_path / "out", max_skipped=0)
    image.write_bytes(sound)
    assert prepare(small_set, tmp_path / "out", max_skipped=0).splits == {"train": 12, "validation": 4}


def test_validation_is_cut_from_each_class_by_seed(tmp_path, inspect):
    counts = {"a": 20, "b": 10, "c": 2, "d": 1}
    source = write_files(
        tmp_path / "s", {f"{name}/{n}.jpg": photo(0, (name, n)) for name in counts for n in range(counts[name])}
    )

    def cut(out, seed):
        assert main(["prepare", str(source), str(tmp_path / out), "--val-fraction", "0.2", "--seed", seed]) == 0
        return [{s["name"] for s in inspect(tmp_path / out, "--list", split)["samples"]} for split in ("train", "val")]

    train, validation = cut("first", "1")
    assert Counter(name[0] for name in validation) == {"a": 4, "b": 2, "c": 1}
    assert (len(train), train & validation) == (26, set())
    assert cut("again", "1")[1] == validation != cut("other", "2")[1]


def test_a_prepared_set_is_a_source_for_other_sizes(reference, tmp_path):
    prepare(reference / "32", tmp_path, [8], workers=1)
    split = open_split(tmp_path, "8", "train")
    assert (split.count, split.class_names) == (1500, tuple(WNIDS))
    assert decode_rgb(split.read(np.array([0]))[0]).shape == (8, 10, 3)


def test_a_strategy_names_the_sizes(small_set, tmp_path):
    assert main(["prepare", str(small_set), str(tmp_path / "out"), "--strategy", "imagenet-104min"]) == 0
    assert sorted(path.name for path in (tmp_path / "out").glob("[0-9]*")) == ["160", "320"]


def test_too_little_space_is_refused_before_the_work(small_set, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="MB are free"):
        prepare(small_set, tmp_path / "out")
    assert not list(tmp_path.rglob("*.records"))


def test_bad_arguments(small_set, tmp_path, refusal):
    out = tmp_path / "out"
    assert "lies inside the source" in refusal("prepare", small_set, small_set / "out")
    assert "sizes must be from 1" in refusal("prepare", small_set, out, "--sizes", "0")
    assert "a validation split of its own" in refusal("prepare", small_set, out, "--val_fraction", "0.1")
    assert "mount-s3" in refusal("prepare", "s3://bucket/set", out)
    assert "cannot be written" in refusal("prepare", small_set, write_files(tmp_path, {"file": ""}) / "file")
    with locked_folder(out, ""):
        assert "another `prepare` is writing here" in refusal("prepare", small_set, out)


def test_inspect_shows_the_imbalance(small_set, capsys):
    write_files(small_set / "train" / WNIDS[0], {f"more{n}.jpg": picture(0) for n in range(6)})
    assert main(["inspect", str(small_set)]) == 0
    assert "train: 18 images of 3 classes, 4 to 10 a class (imbalance 2.5)" in capsys.readouterr().out
