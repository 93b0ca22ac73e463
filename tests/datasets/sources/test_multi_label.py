import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.datasets.label_sets import LabelSets
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.errors import InputError
from tests.datasets.writers import picture, write_files

IMAGES = {"images/a b.jpg": picture(0), "images/c.jpg": picture(1), "images/d.jpg": picture(2)}
SEA_LION = {"a b": ["cat", "sea lion"], "c": ["train"], "d": []}
CAT = {"a b": ["cat", "train"], "c": ["dog"], "d": []}
NUMBERS = {"a b": ["0", "2"], "c": ["1"], "d": []}
STORED = Path(__file__).parents[1] / "formats/multi-label-index-v2"


def labels_in(source, split="train"):
    return {
        Path(it.name).stem: [source.class_names[label] for label in source.classes_of(it)]
        for it in source.splits[split]
    }


def read(folder, files):
    return open_source(write_files(folder, IMAGES | files), "multi-label")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("file,labels\na b.jpg,sea lion|cat\nc.jpg,train\nd.jpg,\n", SEA_LION),
        ('file,labels\r\na b.jpg,"cat , sea lion,cat"\r\nc.jpg,train\r\nd.jpg\r\n', SEA_LION),
        ('file;tags;size\na b.jpg;"cat;sea lion";5\nc.jpg;train;6\nd.jpg;;7\n', SEA_LION),
        (",file,labels\n0,a b.jpg,\"['cat', 'sea lion']\"\n1,c.jpg,['train']\n2,d.jpg,[]\n", SEA_LION),
        ("a b.jpg,cat\nc.jpg,train\nimages/a b.jpg,sea lion\nd.jpg,\n", SEA_LION),
        ("file,labels\na b.jpg,cat,sea lion\nc.jpg,train\nd.jpg\n", SEA_LION),
        ("file,label 1,label 2,note\na b.jpg,cat,sea lion,dark\nc.jpg,train,,\nd.jpg,,,\n", SEA_LION),
        ("image,cat,sea lion,train\na b,1,1,0\nc,0,0,1\nd,0,0,0\n", SEA_LION),
        ("image,cat,sea lion,train\na b,1,1,\nc,,,1\nd,,,\n", SEA_LION),
        ("image,cat,sea lion,train\n-,-,-,-\na b,1,1,0\nc,0,0,1\nd,0,0,0\n", SEA_LION),
        ('file\tpick\na b.jpg\t{"choices": ["c\\u0061t", "sea lion"]}\nc.jpg\ttrain\nd.jpg\n', SEA_LION),
        ("file,tag1,tag2\na b.jpg,cat,sea lion\nc.jpg,train,\nd.jpg,,\n", SEA_LION),
        ("file,label,dark\na b.jpg,cat,0\na b.jpg,sea lion,0\nc.jpg,train,1\nd.jpg,,0\n", SEA_LION),
        ("a b.jpg,cat,train\nc.jpg,dog\nd.jpg\n", CAT),
        ("image_name,tags\na b,cat train\nc,dog\nd,\n", CAT),
        ("a b.jpg cat train\nc.jpg  dog\nd.jpg\n", CAT),
        ("a b.jpg 2 0\nc.jpg 1\nd.jpg\n", NUMBERS),
        ("a b.jpg 2,0\nc.jpg 1\nd.jpg\n", NUMBERS),
        ('a b.jpg,"[0, 2]"\nc.jpg,[1]\nd.jpg,[]\n', NUMBERS),
        ("a b.jpg;0,0\na b.jpg;2,0\nc.jpg;1,0\nd.jpg;\n", NUMBERS),
        ("a b.jpg 1 0 1\nc.jpg 0 1 0\nd.jpg 0 0 0\n", NUMBERS),
        ("a b.jpg,1,0,1\nc.jpg,0,1,0\nd.jpg,0,0,0\n", NUMBERS),
    ],
)
def test_lists_of_several_labels_as_people_write_them(tmp_path, content, expected):
    assert labels_in(read(tmp_path, {"train.csv": content})) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("c.jpg,1|2\nd.jpg,3|cat\n", "line 2: the label 'cat' is not a whole number"),
        ("c.jpg 1 -1 1\nd.jpg -1 1 1\n", "line 1: has the label -1"),
        ("file,cat,dog\nc.jpg,1,-1\nd.jpg,0,1\n", "line 2: has '-1' under dog"),
        ("file,label1,label2\n" + "c.jpg,1,0\n" * 3 + "d.jpg,0,NA\n", "line 5: has 'NA' under label2"),
        ("c.jpg 1 0 0\nd.jpg 0 1\n", "line 1: seems to have a 0 or 1 for each class"),
        ("c.jpg,cat\nd.jpg,\n", "needs two"),
        ("c.jpg,cat|dog\nd.jpg,nan\n", "line 2: the label nan stands for no label"),
        ('c.jpg;{"cat": 1, "dog": 0}\nd.jpg;cat\n', "line 1: .* is not a plain list of labels"),
        ('c.jpg;[{"taxonomy": [["pet", "cat"]]}]\nd.jpg;cat\n', "line 1: .* is not a plain list of labels"),
        ("id,label,Confidence\nc,cat,1\nd,dog,0\n", "line 3: Confidence may say that this row's label does not"),
        ("id,label,seen\nc,cat,present\nc,dog,absent\nd,dog,present\n", "line 3: seen may say"),
        ("id,label,truth\nc,cat,-1\nc,dog,1\nd,dog,1\n", "line 2: truth may say"),
        ("file,cat,dog\nc.jpg,0,0\nd.jpg,0,0\n", "gives no image a label"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, {"train.csv": content})


def test_a_single_choice_keeps_its_spaces_beside_lists_of_choices(tmp_path):
    found = read(tmp_path, {"train.csv": 'c.jpg\t{"choices": ["cat", "dog"]}\nd.jpg\tsea lion\n'})
    assert labels_in(found) == {"c": ["cat", "dog"], "d": ["sea lion"]}


def test_class_folders_may_hold_a_copy_for_each_label(tmp_path):
    files = {"cat/c.jpg": picture(0), "dog/c.jpg": picture(0), "dog/d.jpg": picture(1), "no_label/e.jpg": picture(2)}
    source = open_source(write_files(tmp_path, files), "multi-label")
    assert (labels_in(source), source.left_out) == ({"c": ["cat", "dog"], "d": ["dog"], "e": []}, [])
    with pytest.raises(InputError, match=r"(?s)cat/c\.jpg, dog/c\.jpg.*--layout multi-label"):
        open_source({"train": tmp_path})


def test_labels_that_look_like_several_are_refused_in_a_named_list_too(tmp_path):
    write_files(tmp_path, IMAGES | {"mine.csv": "c.jpg,cat|dog\nd.jpg,dog\n"})
    with pytest.raises(InputError, match=r"mine\.csv --layout multi-label"):
        open_source(tmp_path / "mine.csv")


def test_splits_named_outright_share_their_classes(tmp_path):
    write_files(tmp_path, IMAGES | {"a.csv": "a b.jpg,ant|bee|cat\nd.jpg,\n", "b.csv": "c.jpg,cat|bee\n"})
    source = open_source({"train": tmp_path / "a.csv", "validation": tmp_path / "b.csv"}, "multi-label")
    assert labels_in(source) == {"a b": ["ant", "bee", "cat"], "d": []}
    assert labels_in(source, "validation") == {"c": ["bee", "cat"]}


def targets_in(data, size):
    split = open_split(data, size, "train")
    rows = split.targets(np.arange(split.count))
    return {
        Path(split.source_name(n)).stem: [split.class_names[it] for it in row.nonzero()[0]]
        for n, row in enumerate(rows)
    }


def test_labels_survive_preparing_and_preparing_again(tmp_path, inspect):
    write_files(tmp_path / "source", IMAGES | {"train.csv": "a b.jpg,sea lion|cat\nc.jpg,train\nd.jpg,\n"})
    prepare(tmp_path / "source", tmp_path / "first", [16], layout="multi-label")
    prepare(tmp_path / "first/16", tmp_path / "second", [8])
    assert targets_in(tmp_path / "first", "16") == targets_in(tmp_path / "second", "8") == SEA_LION
    found = inspect(tmp_path / "first", "--verify", "--list", "train")
    assert (found["multi_label"], found["splits"], found["per_class"]) == (True, {"train": 3}, {"train": [1, 1, 1]})
    assert sorted(sample["labels"] for sample in found["samples"]) == [[], [0, 1], [2]]


def test_the_stored_sample_opens_and_its_records_never_pass_for_single_labels(tmp_path):
    assert targets_in(STORED, "8") == SEA_LION
    shutil.copytree(STORED / "8", tmp_path / "8", ignore=shutil.ignore_patterns("index*"))
    for attempt in (lambda: open_split(tmp_path, "8", "train"), lambda: open_source(tmp_path / "8")):
        with pytest.raises(InputError, match="holds multi-label records"):
            attempt()


@given(st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=12))
def test_label_sets_agree_with_plain_python(images):
    combinations = sorted({tuple(sorted(it)) for it in images})
    labels = np.array([combinations.index(tuple(sorted(it))) for it in images])
    sets = LabelSets(combinations, 5)
    counts = [sum(label in it for it in images) for label in range(5)]
    assert [set(row.nonzero()[0]) for row in sets.multi_hot(labels)] == images
    assert sets.counts(labels).tolist() == counts
    assert sets.rarest(labels).tolist() == [min(sorted(it), key=counts.__getitem__, default=5) for it in images]
