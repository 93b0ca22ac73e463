"""Which columns of a list are taken, and the commands that are offered where that would be a guess."""

import csv
import io
import json
import random

import pytest

import hvdtrain
from hvdtrain.datasets.sources.column_names import ColumnNames
from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.datasets.sources.readings import Doubt
from hvdtrain.errors import InputError
from tests.datasets.sources.truth import offered_commands
from tests.datasets.writers import photo, write_files

IMAGES = {f"img/{name}.jpg": photo(n % 3, n) for n, name in enumerate("abcd")}
PETS = [["cat"], ["dog"], ["cat"], ["dog"]]
HEADING_LIKE = [
    *("label", "labels", "class", "classes", "Label", "target", "category", "tags", "classroom", "label_maker"),
    *("class_a", "class_b", "label1", "label2", "no_helmet", "no_vest", "split", "set", "subset", "notes", "total"),
    *("file", "path", "image", "id", "index", "train", "test", "is_valid", "is_train", "10", "20", "a, b", "-x"),
]


def table(*rows):
    """Adds the paths in front."""
    paths = ["file", *(f"{name}.jpg" for name in "abcd")]
    return "".join(f"{path},{row}\n" for path, row in zip(paths, rows, strict=True))


def labels_in(source):
    return [[source.class_names[it] for it in source.classes_of(sample)] for sample in source.splits["train"]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (table("Tierart,Nr,Ort", "cat,7,zoo", "dog,8,zoo", "cat,9,zoo", "dog,10,zoo"), PETS),
        (table("label_id,species", "x1,cat", "x2,dog", "x3,cat", "x4,dog"), PETS),
        (table("class_weight,Label", "0.5,cat", "2,dog", "0.5,cat", "2,dog"), PETS),
        (table("label,blurred,dark", "cat,1,0", "dog,0,1", "cat,1,0", "dog,0,1"), PETS),
        (table("label_cat,label_dog", "True,False", "False,True", "True,False", "False,True"), PETS),
        (table("class,gym,hall", "1,0,0", "0,1,0", "0,0,1", "1,0,0"), [["class"], ["gym"], ["hall"], ["class"]]),
        (table("split,whole", "1,0", "0,1", "1,0", "0,1"), [["split"], ["whole"]] * 2),
        (table("is_bus,is_train", "1,0", "0,1", "1,0", "0,1"), [["is_bus"], ["is_train"]] * 2),
        (table("no_cap,no_mask", "1,0", "0,1", "1,0", "0,1"), [["no_cap"], ["no_mask"]] * 2),
        (table("1990,2005", "1,0", "0,1", "1,0", "0,1"), [["1990"], ["2005"]] * 2),
        ("a.jpg,1,0,0\nb.jpg,0,0,1\n", [["0"], ["2"]]),
        (
            "annotation_id,annotator,breed,id,image,lead_time\n1,ann,cat,1,/data/local-files/?d=img%2Fa.jpg,2.5\n"
            "2,ann,dog,2,https://host.example/set/img/%62.jpg?Expires=1,2.5\n3,bo,cat,3,s3://set/img/c.jpg,1.0\n"
            "4,bo,dog,4,file:///home/me/img/d.jpg,9.1\n",
            PETS,
        ),
    ],
)
def test_content_tells_the_labels(tmp_path, content, expected):
    assert labels_in(open_source(write_files(tmp_path, IMAGES | {"train.csv": content}))) == expected


@pytest.mark.parametrize(
    ("content", "class_names"),
    [
        (table("pet,labeller", "cat,ann", "dog,ann", "cat,bo", "dog,bo"), [["cat", "dog"], ["ann", "bo"]]),
        (table("label,other", "1,0", "0,1", "1,0", "0,1"), [["0", "1"], ["label", "other"]]),
        (table("label,tag", "1,1", "0,1", "1,0", "0,0"), [["0", "1"], ["label", "tag"]]),
        (table("label,label", "a1,x", "a2,x", "a1,y", "a2,y"), [["a1", "a2"], ["x", "y"]]),
        (
            table('-age,"big, old",it\'s', "ab,1,0", "ab,0,1", "cd,1,0", "cd,0,1"),
            [["ab", "cd"], ["big, old", "it's"]],
        ),
        ("a.jpg,cat,in\nb.jpg,dog,in\nc.jpg,cat,out\nd.jpg,dog,out\n", [["cat", "dog"], ["in", "out"]]),
        ("left,right,label\na.jpg,c.jpg,cat\nb.jpg,d.jpg,dog\n", [["cat", "dog"]] * 2),
    ],
)
def test_two_readings_are_refused_with_a_command_for_each(tmp_path, cli, refusal, content, class_names):
    write_files(tmp_path, IMAGES | {"mine.csv": content})
    message = refusal("inspect", "--train", tmp_path / "mine.csv", "--json")
    assert "several columns could hold" in message
    assert [json.loads(cli(*words))["class_names"] for words in offered_commands(message)] == class_names


def test_offered_commands_keep_the_columns_that_were_named(tmp_path, cli, refusal):
    content = "left,right,pet,side\na.jpg,c.jpg,cat,in\nb.jpg,d.jpg,dog,out\n"
    source = write_files(tmp_path / "set", IMAGES | {"mine.csv": content}) / "mine.csv"
    second_path = offered_commands(refusal("prepare", source, tmp_path / "out", "--sizes", 8))[1]
    cli(*offered_commands(refusal(*second_path))[-1])
    found = json.loads(cli("inspect", tmp_path / "out", "--list", "train", "--json"))
    assert found["class_names"] == ["in", "out"]
    assert {it["name"]: it["label"] for it in found["samples"]} == {"c.jpg": 0, "d.jpg": 1}


def test_python_names_columns_too(tmp_path):
    content = table("cat,dog,kept", "1,0,1", "0,1,1", "1,0,0", "0,1,1")
    source = write_files(tmp_path / "set", IMAGES | {"train.csv": content})
    manifest = hvdtrain.prepare(source, tmp_path / "out", sizes=[8], path_column=1, class_columns=["cat", "dog"])
    assert manifest["class_names"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (ColumnNames(label_column="pets"), "has no one column 'pets'. Its headings are file, pet"),
        (ColumnNames(label_column="3"), "has no one column '3'"),
        (ColumnNames(path_column="pet"), "column 2 names no image"),
        (ColumnNames(class_columns=["pet", "2"]), "line 2: has 'cat' under pet"),
        (ColumnNames(None, "pet", ["a", "b"]), "give either"),
    ],
)
def test_a_wrong_name_is_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        open_source(write_files(tmp_path, IMAGES | {"my.csv": table("pet", "cat", "dog", "cat", "dog")}), columns=names)


def test_names_that_no_list_takes_are_refused(tmp_path):
    write_files(tmp_path, {"cat/a.jpg": photo(0, 0), "dog/b.jpg": photo(1, 1)})
    with pytest.raises(InputError, match="has no list with the columns of --label_column pet"):
        open_source(tmp_path, columns=ColumnNames(label_column="pet"))


def test_a_named_column_overrules_the_folders(tmp_path):
    files = {f"train/{c}/{n}.jpg": photo(0, (c, n)) for c in ("cat", "dog") for n in range(2)}
    rows = "".join(f"{name},{name.split('/')[1]},{side}\n" for name, side in zip(files, ["in", "out"] * 2, strict=True))
    write_files(tmp_path, files | {"extra.csv": f"file,pet,side\n{rows}"})
    assert open_source(tmp_path).class_names == ["cat", "dog"]
    assert labels_in(open_source(tmp_path, columns=ColumnNames(label_column="side"))) == [["in"], ["out"]] * 2


@pytest.mark.parametrize("extra", ["", ",age"])
def test_a_test_list_gets_no_labels_from_another_column(tmp_path, extra):
    test = f"file,site{extra}\n" + "".join(f"t{n}.jpg,{n % 2}{extra and f',{n // 2}'}\n" for n in range(4))
    files = {f"test/t{n}.jpg": photo(0, -n) for n in range(4)}
    train = table("site,label", "0,0", "0,1", "1,2", "1,2")
    assert list(open_source(write_files(tmp_path, IMAGES | files | {"train.csv": train, "test.csv": test})).splits) == [
        "train"
    ]


def random_list(draw, multi_label):
    """Returns the text, each image's classes, and the names of the columns that give them."""
    classes = draw.sample(HEADING_LIKE, draw.randint(2, 5))
    if len({name.lower() for name in classes}) < len(classes):
        return random_list(draw, multi_label)
    truth = [[name] for name in classes * 2] + [draw.sample(classes, 2 if multi_label else 1) for _ in range(2)]
    draw.shuffle(truth)
    if draw.random() < 0.6:
        no, yes = draw.choice([("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("", "1")])
        rows = [classes, *([yes if name in own else no for name in classes] for own in truth)]
        names = ColumnNames(class_columns=tuple(classes))
    else:
        title = draw.choice(["label", "class", "choice", "classroom", "y"])
        rows = [[title], *(["|".join(own)] for own in truth)]
        names = ColumnNames(label_column=title)
    is_last = draw.random() < 0.3
    for row, path in zip(rows, ["picture", *(f"{n}.jpg" for n in range(len(truth)))], strict=True):
        row.insert(len(row) if is_last else 0, path)
    csv.writer(text := io.StringIO(), delimiter=draw.choice(",;\t")).writerows(rows)
    return text.getvalue(), list(map(sorted, truth)), names


def test_classes_that_look_like_headings_are_never_misread(tmp_path):
    write_files(tmp_path, {f"{n}.jpg": photo(0, n) for n in range(12)})
    refusals = 0
    for seed in range(1000):
        draw = random.Random(seed)
        layout = draw.choice(["list-files", "multi-label"])
        text, truth, names = random_list(draw, layout == "multi-label")
        (tmp_path / "my.csv").write_text(text)
        try:
            try:
                source = open_source(tmp_path / "my.csv", layout)
            except Doubt as doubt:
                refusals += 1
                if names.flags() not in [reading[1 : 1 + len(names.flags())] for reading in doubt.readings]:
                    raise
                source = open_source(tmp_path / "my.csv", layout, columns=names)
        except InputError as error:
            # Only a mix of numbers and words may be refused with no command.
            assert names.label_column and "not a whole number" in str(error), text
            continue
        assert labels_in(source) == truth, text
    assert refusals < 100
