import pickle
import tarfile

import numpy as np
import pytest

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.layouts import LAYOUTS
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.datasets.sources.trees import list_images
from hvdtrain.errors import InputError
from tests.datasets import writers
from tests.datasets.writers import LABELS, WNIDS, WRITERS, class_shown, picture, read_files, tar_of, write_files, zip_of


def labels_by_name(source, split="train"):
    return {sample.name: sample.label for sample in source.splits[split]}


def test_every_layout_has_a_writer():
    assert set(WRITERS.values()) == set(LAYOUTS) - {"leaf-folders", "multi-label"}  # which are never recognised


@pytest.mark.parametrize("packing", ["folder", "set.tar.gz", "set.zip"])
@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_each_picture_keeps_its_class(tmp_path, inspect, write, packing):
    source = tmp_path / "folder"
    write(source)
    files = read_files(source)
    if packing != "folder":
        wrapped = {f"wrapper/{name}": content for name, content in files.items()}
        write_files(tmp_path, {packing: zip_of(wrapped) if packing == "set.zip" else tar_of(wrapped, "gz")})

    found = inspect(tmp_path / packing, "--verify")
    prepare(tmp_path / packing, tmp_path / "out", [16, 64])

    assert (found["layout"], found["classes"]) == (WRITERS[write], 3)
    assert found["splits"] == {"train": 12, "validation": 4}
    assert read_files(source) == files
    for name, labels in LABELS.items():
        for size in "16", "64":
            split = open_split(tmp_path / "out", size, name)
            assert sorted(split.labels) == sorted(labels)
            assert list(map(class_shown, split.read(np.arange(split.count)))) == list(split.labels)
            assert split.class_names in (tuple(WNIDS), ("0", "1", "2"))


def test_class_folders_as_people_keep_them(tmp_path):
    image = picture(0)
    stray = [".DS_Store", "Train/b/._x.JPEG", "Train/b/Thumbs.db", "Train/b/notes.txt", "Train/logs/run.log"]
    files = {
        "Train/b/x.JPEG": image,
        "Train/b/no extension": image,
        "Train/b/more/ILSVRC2012_val_00000001.JPEG": image,
        "Train/.ipynb_checkpoints/x.jpg": image,
        "Train/cre\u0300me bru\u0302le\u0301e/y.Jpg": image,
        "VALIDATION/crème brûlée/z.png": image,
        "VALIDATION/B/w.png": image,
        "test/unlabelled.jpg": image,
        "noisy_labels.csv": "path,label\nTrain/b/x.JPEG,wrong\n",
    }
    root = write_files(tmp_path / "set", files | dict.fromkeys(stray, "stray"))
    (root / "Train/a").mkdir()
    (root / "Train/linked").symlink_to(write_files(tmp_path / "elsewhere", {"v.jpg": image}))
    (root / "Train/b/loop").symlink_to(root)

    source = open_source(root)

    assert source.class_names == ["a", "b", "crème brûlée", "linked"]
    assert sorted(labels_by_name(source).values()) == [1, 1, 1, 2, 3]
    assert labels_by_name(source, "validation") == {"VALIDATION/B/w.png": 1, "VALIDATION/crème brûlée/z.png": 2}


def test_class_folders_without_splits_are_train(tmp_path):
    source = open_source(write_files(tmp_path, {"dog/1.jpg": picture(1), "cat/1.jpg": picture(0), "docs/a.txt": "a"}))
    assert (list(source.splits), labels_by_name(source)) == (["train"], {"cat/1.jpg": 0, "dog/1.jpg": 1})


def test_member_names_never_decide_where_anything_is_written(tmp_path):
    members = {"../../train/a/1.jpg": picture(0), "/train/b/2.jpg": picture(1)}
    inner = write_files(tmp_path / "x" / "y", {"set.tar": tar_of(members)})
    assert prepare(inner / "set.tar", inner / "out", [16]).splits == {"train": 2}
    assert all(name.startswith(("x/y/out/", "x/y/set.tar")) for name in read_files(tmp_path))


def test_links_inside_a_tar_are_followed(tmp_path):
    write_files(tmp_path / "set", {"a/1.jpg": picture(1), "b/1.jpg": picture(0)})
    (tmp_path / "set/b/hard.jpg").hardlink_to(tmp_path / "set/a/1.jpg")
    (tmp_path / "set/b/soft.jpg").symlink_to("../a/1.jpg")
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        tar.add(tmp_path / "set", "set")
    shown = {
        sample.name: class_shown(sample.file.read()) for sample in open_source(tmp_path / "set.tar").splits["train"]
    }
    assert shown == {"a/1.jpg": 1, "b/1.jpg": 0, "b/hard.jpg": 1, "b/soft.jpg": 1}


@pytest.mark.parametrize(("name", "kept"), [("set.tar", 1536), ("set.tar", 2000), ("set.tgz", -6), ("set.zip", -30)])
def test_a_cut_archive_is_refused(tmp_path, name, kept):
    files = {f"train/{n % 2}/{n}.jpg": picture(0) for n in range(4)}
    archive = zip_of(files) if name == "set.zip" else tar_of(files, "gz" if name == "set.tgz" else "")
    write_files(tmp_path, {name: archive[:kept]})
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        open_source(tmp_path / name)


def test_a_single_official_tar_finds_the_devkit_beside_it(tmp_path):
    writers.imagenet_tars(tmp_path)
    labels = labels_by_name(open_source(tmp_path / "ILSVRC2012_img_val.tar"), "validation")
    assert [labels[name] for name in sorted(labels)] == LABELS["validation"]
    assert sorted(labels_by_name(open_source(tmp_path / "ILSVRC2012_img_train.tar")).values()) == sorted(
        LABELS["train"]
    )


@pytest.mark.parametrize("inner", ["ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_a_folder_inside_kaggles_finds_the_labels_above_it(tmp_path, inner):
    writers.kaggle(tmp_path)
    assert [sample.label for sample in open_source(tmp_path / inner).splits["validation"]] == LABELS["validation"]


def test_tiny_imagenets_layout_with_other_names(tmp_path):
    files = dict.fromkeys(["train/cat/images/a.jpg", "train/dog/images/b.jpg", "val/images/c.jpg"], picture(0))
    write_files(tmp_path, files | {"val/val_annotations.txt": "c.jpg\tdog\t0\t0\t9\t9\n", "wnids.txt": "dog\ncat\n"})
    assert labels_by_name(open_source(tmp_path), "validation") == {"val/images/c.jpg": 1}


def test_a_class_named_like_a_shard_is_still_a_class(tmp_path, inspect):
    write_files(tmp_path, {"train/test_1/a.jpg": picture(0), "train/test_2/b.jpg": picture(0)})
    assert inspect(tmp_path)["class_names"] == ["test_1", "test_2"]


def test_parquet_with_other_column_names(tmp_path):
    writers.parquet(tmp_path, image="img", label="fine_label")
    source = open_source(tmp_path)
    assert source.class_names == WNIDS
    assert [class_shown(sample.file.read()) for sample in source.splits["train"]] == [
        0,
        2,
        1,
        0,
        2,
        1,
        1,
        0,
        2,
        1,
        0,
        2,
    ]


@pytest.mark.parametrize(("name", "labels"), [("data_batch_1.bin", b"\x07"), ("train.bin", b"\x02\x07")])
def test_cifar_rows_are_planes_of_red_green_and_blue(tmp_path, name, labels):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    (sample,) = open_source(write_files(tmp_path, {name: labels + image.transpose(2, 0, 1).tobytes()})).splits["train"]
    assert sample.label == 7
    assert np.array_equal(decode_rgb(sample.file.read()), image)


@pytest.mark.parametrize(
    ("write", "name", "content", "message"),
    [
        (writers.imagenet_tars, "ILSVRC2012_devkit_t12.tar.gz", None, "no labels without the devkit"),
        (writers.kaggle, "LOC_val_solution.csv", "ImageId,PredictionString\n", "has no label for .*val_0000000"),
        (writers.kaggle, "LOC_val_solution.csv", None, "LOC_val_solution.csv"),
        (writers.tiny_imagenet, "wnids.txt", WNIDS[0], "not among this set's 1 classes"),
        (writers.tiny_imagenet, "val/val_annotations.txt", "val_1.JPEG\t\n", "line 1: has no WordNet ID"),
        (writers.caffe_lists, "val.txt", "1.JPEG 0\n2.JPEG two\n", "val.txt, line 2: the label 'two'"),
        (writers.caffe_lists, "val.txt", "1.JPEG 0\n1.JPEG 2\n", "line 2: gives 1.JPEG the label 2, but"),
        (writers.caffe_lists, "val.txt", "1.JPEG 0\n2.JPEG\n", "val.txt, line 2: 2.JPEG has no label"),
        (writers.caffe_lists, "val.txt", "1.JPEG 99999999999\n", "its label 99999999999 is outside"),
        (
            writers.parquet,
            "data/train-00001-of-00002.parquet",
            None,
            "train-00001-of-00002.parquet: the shard is missing",
        ),
        (writers.parquet, "data/train-00001-of-00002.parquet", "PAR1", "is not a whole parquet file"),
        (writers.webdataset, "set-train-0002.tar", tar_of({"k.cls": b"1"}), "the key k lacks its image"),
        (writers.idx, "train-labels-idx1-ubyte", b"\0\0\x08\x01\0\0\0\x01\0", "has 1 labels for 12 images"),
        (writers.idx, "train-labels-idx1-ubyte", b"\0\0\x08\x01\xff\xff\xff\xff", "its header promises"),
        (writers.idx, "train-labels-idx1-ubyte", None, "has no train-labels-idx1-ubyte beside it"),
        (writers.cifar, "cifar-10-batches-bin/test_batch.bin", b"\0" * 100, "are not whole rows"),
    ],
)
def test_a_broken_source_is_refused_with_the_place(tmp_path, write, name, content, message):
    write(tmp_path / "set")
    (tmp_path / "set" / name).unlink() if content is None else write_files(tmp_path / "set", {name: content})
    with pytest.raises(InputError, match=message):
        open_source(tmp_path / "set")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"readme.md": "hello"}, "not a data set in a known layout. It holds readme.md"),
        ({"data_batch_1": pickle.dumps({})}, "pickles can run any code"),
        ({"train/a/1.jpg": picture(0), "val/1.jpg": picture(0)}, "val: its images are not in class folders"),
        ({"one/train/a/1.jpg": picture(0), "two/train/a/1.jpg": picture(0)}, "has a data set further down"),
    ],
)
def test_what_is_no_labelled_set_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, files))


def test_list_images_takes_files_as_given_and_searches_folders(tmp_path):
    files = {
        "one.dat": picture(0),
        "more/b.png": picture(0),
        "more/deep/a": picture(0),
        "more/._b.png": "",
        "more/c": "",
    }
    write_files(tmp_path, files)
    found = list_images([tmp_path / "one.dat", tmp_path / "more"])
    assert found == [tmp_path / name for name in ("one.dat", "more/b.png", "more/deep/a")]


def test_webdataset_labels_may_be_fields_of_json_files(tmp_path):
    members = {}
    for n, pet in enumerate(["dog", "cat"]):
        members |= {f"{n}.jpg": picture(n), f"{n}.json": f'{{"label": {n}, "pet": "{pet}", "score": 0.5}}'.encode()}
    write_files(tmp_path, {"train-000.tar": writers.tar_of(members)})
    for given in tmp_path, tmp_path / "train-000.tar":
        assert [sample.label for sample in open_source(given).splits["train"]] == [0, 1]
    named = open_source(tmp_path, columns=ColumnNames(label_column="pet"))
    assert [named.class_names[sample.label] for sample in named.splits["train"]] == ["dog", "cat"]
    for field, cause in ("score", "not a whole number or a name"), ("kind", r"Tar shards need a <key>\.cls"):
        with pytest.raises(InputError, match=cause):
            open_source(tmp_path, columns=ColumnNames(label_column=field))


def test_parquet_columns_may_be_named(tmp_path):
    writers.parquet(tmp_path, image="scan", label="coarse_label")
    source = open_source(tmp_path, columns=ColumnNames("scan", "coarse_label"))
    assert sorted(sample.label for sample in source.splits["train"]) == sorted(LABELS["train"])
