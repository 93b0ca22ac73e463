import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.errors import InputError
from tests.datasets.writers import class_shown, picture, write_files

IMAGES = {"images/a b.jpg": picture(0), "images/é,1.jpg": picture(1), "images/0.jpg": picture(2)}


@pytest.mark.parametrize(
    "content",
    [
        "images/a b.jpg 0\nimages/é,1.jpg 1\nimages/0.jpg 2",
        "# made by hand\n\n  a b.jpg   0  \né,1.jpg\t1\n# old.jpg 5\n./images/0.jpg 2\n\n",
        "images\\a b.jpg 0\r\nimages\\é,1.jpg 1\r\nC:\\sets\\images\\0.JPG 2\r\n".encode("cp1252"),
        "a b.jpg\t0\r\ne\u0301,1.jpg\t1\r\n0.jpg\t2\r\n".encode("utf-16"),
        '\ufeffpath,label\na b.jpg,0\n"é,1.jpg",1\n0.jpg,2\n,\n',
        "sep=;\nMy labels;;\n;;\n Class ID ;File;Size\n0,0;a b.jpg;7\n1,0;é,1.jpg;8\n2,0;0.jpg;9\n;Total;24\n",
        ',file,label\n0,a b.jpg,0.0\n1,"é,1.jpg",1.0\n,file,label\n2,0.jpg,2.0\n',
        'file,note,label\na b.jpg,"two\nlines",0E+00\n"é,1.jpg",,1.00E+00\n0.jpg,5" wide,2E+00\n',
        "id|label\na b|0\né,1|1\n0|2\n",
        "file;class\na b.jpg;ant\né,1.jpg;bee\n0.jpg;cat, wild\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, content):
    samples = open_source(write_files(tmp_path, IMAGES | {"train.csv": content})).splits["train"]
    assert [(sample.label, class_shown(sample.file.read())) for sample in samples] == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b.jpg;0;5\n0.jpg;1;6\n", "several columns could hold the labels"),
        ("a b.jpg;cat\n0.jpg;#N/A\n", "line 2: the label #N/A"),
        ("a b.jpg;1\n0.jpg;1.5\n", "line 2: the label '1.5' is not a whole number"),
        ("a b.jpg;1\n0.jpg;1,000\n", "line 2: the label '1,000' is not a whole number"),
        ("a b.jpg;0.25\n0.jpg;7.5\n", "line 1: the label '0.25' .* Regression is not supported"),
        ("a b.jpg;1\n0.jpg;-1\n", "has the labels 1 and -1"),
        ("a b.jpg;1\n0.jpg;-2\n", "line 2: the label '-2' is not a whole number of at least 0"),
        *(
            (f"a b.jpg;cat\né,1.jpg;dog\n0.jpg;{mark}\n", "line 3: the label .* stands for no label")
            for mark in ("-1", "-1.0", "nan", "NA", "<NA>", "NULL", "\\N")
        ),
        ('a b.jpg;cat\n0.jpg;{"choices": ["cat", "dog"]}\n', "line 2: marks several classes"),
        ("file;label;split\na b.jpg;1;later\n", "line 2: the split 'later'"),
        ("gone.jpg;1\n", "has no line with the path of an existing image"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, IMAGES | {"train.csv": content}))


@pytest.mark.parametrize("rows", ["gone.jpg,0\n0.jpg,1\n", "gone,1\n0,1\n"])
def test_a_listed_image_that_is_gone_is_reported(tmp_path, refusal, rows):
    write_files(tmp_path, IMAGES | {"train.csv": f"id,label\n{rows}"})
    assert "train.csv, line 2: gone" in refusal("inspect", tmp_path, "--verify")


@pytest.mark.parametrize("content", [",id,label\n0,2,2\n1,0,0\n2,1,1\n", "label,id\n2,2\n0,0\n1,1\n2,3\n"])
def test_row_numbers_and_labels_do_not_pass_for_numbered_images(tmp_path, content):
    images = {f"images/{number}.jpg": picture(min(number, 2)) for number in range(4)}
    samples = open_source(write_files(tmp_path, images | {"labels.csv": content})).splits["train"]
    assert [class_shown(sample.file.read()) for sample in samples] == [sample.label for sample in samples]


def test_a_class_list_may_say_that_na_is_a_class(tmp_path):
    write_files(tmp_path, IMAGES | {"train.csv": "a b.jpg;EU\n0.jpg;NA\n", "classes.txt": "EU\nNA\n"})
    assert open_source(tmp_path).class_names == ["EU", "NA"]


def test_a_list_given_by_name_accounts_only_for_what_belongs_to_it(tmp_path):
    others = {"holiday/x.jpg": picture(0), "cover.png": picture(0), "run/log.json": "{}", "a.zip": "", "val.csv": ""}
    write_files(tmp_path, IMAGES | others | {"mine.csv": "file;label;fold\na b.jpg;cat;1\n0.jpg;dog;2\n"})
    assert [part.path for part in open_source(tmp_path / "mine.csv").left_out] == [
        "images/é,1.jpg",
        "val.csv",
        "mine.csv",
    ]


def test_folders_do_not_stand_in_for_a_broken_table_of_labels(tmp_path):
    write_files(tmp_path, {"part1/a.jpg": picture(0), "part2/b.jpg": picture(0), "labels.csv": "path,label\nx.jpg,1\n"})
    with pytest.raises(InputError, match=r"labels\.csv: has no line"):
        open_source(tmp_path)
    assert open_source(tmp_path, "class-folders").class_names == ["part1", "part2"]


def test_a_list_given_by_name_may_hold_absolute_paths_and_labels_from_1(tmp_path):
    write_files(tmp_path, IMAGES | {"lists/mine.txt": f"{tmp_path}/images/a b.jpg 1\n../images/0.jpg 3\n"})
    samples = open_source(tmp_path / "lists/mine.txt", label_base=1).splits["train"]
    assert [(sample.label, class_shown(sample.file.read())) for sample in samples] == [(0, 0), (2, 2)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    stems=st.lists(st.text("ab1 ,;'é-", max_size=5).map(lambda text: f"x{text}"), min_size=1, max_size=5, unique=True),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    order=st.sampled_from([1, -1]),
    heading=st.booleans(),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, stems, delimiter, quoting, encoding, order, heading):
    rows = [(f"{stem}.jpg", label) for label, stem in enumerate(stems)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        r[::order] for r in [("path", "label")] * heading + rows
    )
    files = {name: picture(0) for name, _ in rows} | {"train.csv": text.getvalue().encode(encoding)}
    samples = open_source(write_files(tmp_path_factory.mktemp("list"), files)).splits["train"]
    assert [(sample.name, sample.label) for sample in samples] == rows
