"""Nothing is left out in silence, and a doubtful source is refused with commands that work."""

import json
import tarfile
import time
import tracemalloc

import pytest

from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.errors import InputError
from tests.datasets.sources.truth import assert_read_rightly, image, offered_commands
from tests.datasets.writers import class_shown, picture, tar_of, write_files, zip_of

TRAIN = "train"
VALIDATION = "validation"


def folders(pattern, split, classes=("cat", "dog"), count=2):
    return {pattern.format(c=c, n=n): image(split, split and c) for c in classes for n in range(count)}


def flat(folder, split):
    return {f"{folder}/0.jpg": image(split, "cat"), f"{folder}/1.jpg": image(split, "dog")}


SORTED_TRAIN = folders("train/{c}/{n}.jpg", TRAIN)
SORTED_VAL = folders("val/{c}/{n}.jpg", VALIDATION)
BOTH_FLAT = flat("train", TRAIN) | flat("val", VALIDATION)
CAT_AND_DOG = "0.jpg,cat\n1.jpg,dog\n"

READABLE = {
    "folders and a list": SORTED_TRAIN | flat("val", VALIDATION) | {"val.txt": "1.jpg dog\n0.jpg cat\n"},
    "folders and named numbers": SORTED_TRAIN
    | flat("val", VALIDATION)
    | {"val.txt": "0.jpg 1\n1.jpg 0\n", "classes.txt": "dog\ncat\n"},
    "a table in each split": BOTH_FLAT
    | dict.fromkeys(["train/metadata.csv", "val/metadata.csv"], f"file_name,label\n{CAT_AND_DOG}"),
    "lists in meta": BOTH_FLAT | dict.fromkeys(["meta/train.txt", "meta/val.txt"], CAT_AND_DOG),
    "one table for two folders": BOTH_FLAT
    | {"labels.csv": "train/0.jpg,cat\ntrain/1.jpg,dog\nval/0.jpg,cat\nval/1.jpg,dog\n"},
    "a flag for the split": BOTH_FLAT
    | {"labels.csv": "name,label,is_valid\n0,cat,False\n1,dog,False\n0,cat,True\n1,dog,True\n"},
    "a table of splits": folders("{c}/t.jpg", TRAIN)
    | folders("{c}/v.jpg", VALIDATION)
    | {"splits.csv": "file,split\ncat/t.jpg,train\ndog/t.jpg,train\ncat/v.jpg,val\ndog/v.jpg,val\n"},
    "one-hot": flat("img", TRAIN) | {"train.csv": "file,label_dog,label_cat\n0.jpg,0,1\n1.jpg,1,0\n"},
    "one-hot by name": flat("img", TRAIN) | {"train.csv": "image,dog,cat,Notes\n0,0.0,1E+00,dark\n1,1.0,0.0,\n"},
    "numbered class list": flat("img", TRAIN) | {"train.txt": "0.jpg 2\n1.jpg 1\n", "classes.txt": "1 dog\n2 cat\n"},
    "a class called train": folders("{c}/{n}.jpg", TRAIN, ("bus", "train", "truck")),
    "a class called valid": folders("{c}/{n}.jpg", TRAIN, ("invalid", "valid")),
    "long split names": folders("training_set/{c}/{n}.jpg", TRAIN) | folders("test_set/{c}/{n}.jpg", VALIDATION),
    "camel case": folders("myTrain/{c}/{n}.jpg", TRAIN) | folders("myTest/{c}/{n}.jpg", VALIDATION),
    "trainval": flat("train", TRAIN)
    | flat("test", VALIDATION)
    | dict.fromkeys(["trainval.txt", "test.txt"], CAT_AND_DOG),
    "folders of years": folders("train/{c}/202{n}/a.jpg", TRAIN),
}


@pytest.mark.parametrize("name", READABLE)
def test_it_is_read_rightly(tmp_path, name):
    assert_read_rightly(open_source(write_files(tmp_path, READABLE[name])), READABLE[name])


def test_what_is_left_out_is_listed_everywhere(tmp_path, cli, inspect):
    unused = folders("test/{c}/{n}.jpg", None) | {"train/cover.jpg": image(), "boxes.json": "{}", "README.txt": "hi"}
    source = write_files(tmp_path / "set", SORTED_TRAIN | SORTED_VAL | unused | {"more.zip": zip_of({})})
    (source / "train/owl").symlink_to("nowhere")

    left_out = inspect(source)["left_out"]
    counts = {"test/": 4, "train/cover.jpg": 1, "boxes.json": 0, "more.zip": 0, "train/owl": 0}
    assert {part["path"]: part["images"] for part in left_out} == counts
    line = "left out: train/cover.jpg (1 image): not in a class folder"
    assert line in cli("inspect", source)
    assert line in cli("prepare", source, "--sizes", 8, tmp_path / "out")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["left_out"] == left_out
    assert inspect(tmp_path / "out")["left_out"] == left_out


def test_unused_columns_are_listed(tmp_path, inspect):
    write_files(tmp_path, flat("img", TRAIN) | {"train.csv": "file,label,fold\n0.jpg,cat,1\n1.jpg,dog,2\n"})
    assert inspect(tmp_path)["left_out"] == [
        {"path": "train.csv", "images": 0, "why": "these columns are not used: fold"}
    ]


@pytest.mark.parametrize("packing", ["it's a set", "a set.zip"])
@pytest.mark.parametrize(
    ("files", "cause", "class_names"),
    [
        (
            folders("train/{c}/{n}.jpg", TRAIN, ("diesel", "steam")) | folders("{c}/{n}.jpg", TRAIN, ("bus", "car")),
            "train may be a split, or a class beside bus, car",
            [["diesel", "steam"], ["bus", "car", "train"]],
        ),
        (
            folders("{c}/{n}.jpg", TRAIN) | {"info.csv": "cat/0.jpg,ann\ncat/1.jpg,bo\ndog/0.jpg,bo\ndog/1.jpg,ann\n"},
            "the classes may be the folders (cat, dog), or the labels in info.csv (ann, bo)",
            [["cat", "dog"], ["ann", "bo"]],
        ),
        (
            SORTED_TRAIN | folders("holdout/{c}/{n}.jpg", VALIDATION),
            "leaves out 4 of its 8 images, such as",
            [["cat", "dog"]] * 3,
        ),
        (
            folders("entrainement/{c}/{n}.jpg", TRAIN) | folders("essai/{c}/{n}.jpg", VALIDATION),
            "the classes may be its folders, or those inside entrainement, essai (cat, dog)",
            [["entrainement", "essai"], *[["cat", "dog"]] * 4],
        ),
        (
            folders("{c}/{n}.jpg", TRAIN) | {"train.csv": "file,width\ncat/0.jpg,0\ncat/1.jpg,1\ndog/0.jpg,1\n"},
            "the classes may be the folders (cat, dog), or the labels in train.csv (0, 1)",
            [["cat", "dog"], ["0", "1"]],
        ),
        (
            folders("{c}/{n}.jpg", TRAIN, ("cat", "dog", "test")),
            "test is read as a class, not as a split",
            [["cat", "dog", "test"]],
        ),
        (
            flat("img", TRAIN) | {"train.csv": "file,label\n0.jpg,cat|water\n1.jpg,dog\n"},
            "labels such as 'cat|water' look like several in one",
            [["cat", "dog", "water"], ["cat|water", "dog"]],
        ),
        (
            {"train.tar": tar_of(folders("{c}/{n}.jpg", TRAIN))} | SORTED_VAL,
            "has no train split, and leaves out",
            [["cat", "dog"]] * 2,
        ),
    ],
)
def test_each_reading_comes_with_a_command_that_works(tmp_path, cli, refusal, packing, files, cause, class_names):
    source = tmp_path / packing
    write_files(tmp_path, {packing: zip_of(files)}) if packing.endswith(".zip") else write_files(source, files)
    message = refusal("inspect", source, "--json")
    assert cause in message
    assert [json.loads(cli(*words))["class_names"] for words in offered_commands(message)] == class_names


def test_an_offered_prepare_keeps_the_other_flags(tmp_path, cli, refusal):
    splits = {"train.zip": zip_of(folders("x/{c}/{n}.jpg", TRAIN)), "val.zip": zip_of(folders("{c}/0.jpg", VALIDATION))}
    source = write_files(tmp_path / "set", splits)
    out = tmp_path / "my out"
    (words,) = offered_commands(refusal("prepare", source, out, "--sizes", "8,9"))
    assert not out.exists()
    assert "4 train and 2 validation images in 8/, 9/" in cli(*words)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (SORTED_TRAIN | flat("val", VALIDATION) | {"val.txt": "0.jpg 0\n1.jpg 1\n"}, "nothing says which.*train.txt"),
        (SORTED_TRAIN | {"val.txt": "cat/0.jpg cat\ndog/0.jpg dog\n"}, "2 of 2 validation images are the very files"),
        (SORTED_TRAIN | folders("val/{c}/{n}.jpg", VALIDATION, ("ant", "bee")), "of classes that train lacks"),
        (
            folders("{n}.jpg", TRAIN, count=12) | {"a.csv": "".join(f"{n}.jpg,seen at {n}h\n" for n in range(12))},
            "as many classes as images",
        ),
        (folders("train/{c}/{n}.jpg", TRAIN, ["cat"]), "all its images would be of one class, cat"),
        (folders("{c}/{n}.jpg", TRAIN, ["part1", "part2"]), "sounds like a place where images are kept"),
        (folders("{c}/{n}.jpg", TRAIN, ["cat", "dog", "no_label"]), "put images with no label there"),
        (flat("img", TRAIN) | {"train.csv": "file,cat,Unlabeled\n0.jpg,1,0\n1.jpg,0,1\n"}, "with no label there"),
        (flat("img", TRAIN) | {"train.csv": "file,cat,dog\n0.jpg,1,1\n1.jpg,0,1\n"}, "line 2: marks several classes"),
        (flat("img", TRAIN) | {"train.csv": "file,label\n0.jpg,fish,water\n1.jpg,dog\n"}, "line 2: has more cells"),
        (flat("img", TRAIN) | {"train.csv": '0.jpg,"fish,water"\n1.jpg,dog\n'}, "look like several in one"),
        (flat("img", TRAIN) | {"train.csv": "file,label_a,label_b\n0.jpg,x,y\n1.jpg,x,z\n"}, "several columns"),
    ],
)
def test_a_result_that_cannot_be_right_is_refused(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        open_source(write_files(tmp_path, files))


def test_a_training_image_never_stands_in_for_a_missing_namesake(tmp_path, inspect):
    lists = {"train.txt": "cat/0.jpg 0\ndog/0.jpg 1\n", "val.txt": "cat/0.jpg 0\ndog/1.jpg 1\n"}
    write_files(tmp_path, SORTED_TRAIN | {"val/cat/0.jpg": image()} | lists)
    assert "1 listed files do not exist: dog/1.jpg." in inspect(tmp_path)["warnings"]


def test_splits_named_outright_share_their_labels(tmp_path, inspect):
    files = (
        folders("a/{c}/{n}.jpg", TRAIN, ("ant", "cat", "dog")) | flat("b", VALIDATION) | {"meta/b.txt": "b/1.jpg Dog"}
    )
    write_files(tmp_path, files)
    found = inspect("--train", tmp_path / "a", "--validation", tmp_path / "meta/b.txt", "--list", "val")
    assert (found["class_names"], found["samples"]) == (["ant", "cat", "dog"], [{"name": "b/1.jpg", "label": 2}])
    assert [part["path"] for part in found["left_out"]] == [f"{tmp_path}/b/0.jpg"]


def test_every_folder_of_a_named_split_is_a_class(tmp_path):
    files = folders("{c}/{n}.jpg", TRAIN, ("images", "test", "unlabeled"))
    assert_read_rightly(open_source({TRAIN: write_files(tmp_path, files)}), files)


def test_a_source_is_given_in_one_way(tmp_path, refusal):
    assert "give either one source" in refusal("inspect")
    assert "give either one source" in refusal("prepare", tmp_path, tmp_path, "--train", tmp_path)
    assert "required: DEST" in refusal("prepare", tmp_path)


def test_twin_names_are_one_class_but_letters_keep_their_case(tmp_path):
    labels = ["tabby cat", "tabby cat", "Tabby cat", "tabby\xa0cat", "A", "a", "tabby_cat"]
    files = {f"{n}.jpg": image() for n in range(7)} | {
        "labels.csv": "".join(map("{}.jpg,{}\n".format, range(7), labels))
    }
    source = open_source(write_files(tmp_path, files))
    assert source.class_names == ["A", "a", "tabby cat", "tabby_cat"]
    assert "different classes: tabby cat and tabby_cat" in source.notes[-1]


def test_a_picture_in_both_splits_is_reported(tmp_path, inspect):
    source = write_files(
        tmp_path / "set", SORTED_TRAIN | SORTED_VAL | {"val/cat/x.jpg": SORTED_TRAIN["train/cat/1.jpg"]}
    )
    (warning,) = inspect(source)["warnings"]
    assert warning.startswith("1 of 5 validation images are also in train")
    assert warning.endswith("val/cat/x.jpg is train/cat/1.jpg.")
    assert inspect(source, "--verify")["warnings"] == [warning]


def test_a_zip_may_hold_utf8_names_without_saying_so(tmp_path):
    archive = zip_of({"train/XXX/a.jpg": image(), "train/zoo/a.jpg": image()}).replace(b"XXX", "猫".encode())
    assert open_source(write_files(tmp_path, {"set.zip": archive}) / "set.zip").class_names == ["zoo", "猫"]


@pytest.mark.parametrize("packed", [False, True])
def test_links_accents_and_backslashes_lose_nothing(tmp_path, packed):
    names = ["store/1.jpg", "train/AC\\DC/e\u0301.jpg", "train/AC\\DC/é.jpg", "train/AC\\Milan/1.jpg"]
    source = write_files(tmp_path / "set", dict(zip(names, map(picture, [2, 0, 0, 1]), strict=True)))
    (source / "train/owl").symlink_to("../store")
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        tar.add(source, "set")
    found = open_source(tmp_path / "set.tar" if packed else source)
    assert found.class_names == ["AC\\DC", "AC\\Milan", "owl"]
    assert sorted((s.label, class_shown(s.file.read())) for s in found.splits[TRAIN]) == [
        (0, 0),
        (0, 0),
        (1, 1),
        (2, 2),
    ]


@pytest.mark.parametrize("as_text", [False, True])
def test_parquet_may_hold_paths_for_bytes(tmp_path, refusal, as_text):
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_files(tmp_path, {"img/0.jpg": picture(0), "img/1.jpg": picture(1)})
    paths = ["/home/me/set/img/0.jpg", "img/1.jpg", "img/gone.jpg"]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    column = paths if as_text else pa.array([{"path": path} for path in paths], kind)
    pq.write_table(pa.table({"image": column, "label": [0, 1, 1], "site": [1, 2, 3]}), tmp_path / "train.parquet")
    source = open_source(tmp_path)
    assert [class_shown(sample.file.read()) for sample in source.splits[TRAIN][:2]] == [0, 1]
    assert list(map(str, source.left_out)) == ["train.parquet: these columns are not used: site"]
    assert "row 2: holds no image, only the path img/gone.jpg" in refusal("inspect", tmp_path, "--verify")


def test_a_list_takes_linear_time_when_classes_reuse_file_names(tmp_path):
    names = [f"c{label}/{n}.jpg" for label in range(2000) for n in range(5)]
    listed = "".join(f"{name} {at // 5}\n" for at, name in enumerate(names))
    write_files(tmp_path, {"set.zip": zip_of({f"train/{name}": b"" for name in names} | {"train.txt": listed})})
    start = time.process_time()
    assert len(open_source(tmp_path / "set.zip").splits[TRAIN]) == 10_000
    assert time.process_time() - start < 4


def test_one_long_row_does_not_lengthen_the_others(tmp_path):
    write_files(tmp_path, flat("img", TRAIN) | {"train.csv": CAT_AND_DOG * 500 + "," * 300_000 + "x\n"})
    tracemalloc.start()
    try:
        assert open_source(tmp_path).class_names == ["cat", "dog"]
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
