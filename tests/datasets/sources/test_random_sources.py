"""Random mixes of folders, lists, archives, names and stray files: each is read rightly or refused, never misread."""

import os
import posixpath
import random
import unicodedata

from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.errors import InputError
from tests.datasets.sources.truth import assert_read_rightly, image
from tests.datasets.writers import tar_of, write_files, zip_of

SEEDS = range(int(os.environ.get("HVDTRAIN_RANDOM_SOURCES", 400)))
CLASSES = ["cat", "tabby cat", "crème", "猫", "train", "valid", "test_tube", "AC\\DC", "AC\\Milan", "n01", "a, b"]
FOLDERS = [
    ("train", "val"),
    ("Train", "Test"),
    ("training_set", "test_set"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("train/train", "valid/valid"),
    ("train/images", "validation/images"),
    ("TrainData", "dev"),
]
STRAYS = [".DS_Store", "README.md", "notes.txt", "docs/info.csv", "stats.csv", "__MACOSX/._a.jpg", "meta/x.json"]


class Builder:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.classes = sorted(draw.sample(CLASSES, draw.randint(2, 4)))
        self.splits = ["train", "validation"][: draw.choice([1, 2, 2, 2])]
        self.folders = dict(zip(("train", "validation"), draw.choice(FOLDERS), strict=True))
        self.numbers = None
        self.files = {}
        draw.choice([self.class_folders, self.list_for_each_split, self.one_table, self.folders_and_list])()
        for name in draw.sample(STRAYS, draw.randint(0, 3)):
            self.files[name] = "name,value\nsize,3\n"
        for name in draw.sample(["cover.jpg", "unlabeled/a.jpg", "unlabeled/b.jpg"], draw.choice([0, 0, 1, 2])):
            self.files[name] = image()

    def spelt(self, name):
        twins = [name.replace("ca", "Ca"), name.replace(" ", "\xa0"), unicodedata.normalize("NFD", name)]
        return self.draw.choice([name] * 12 + twins)

    def add_images(self, split, folder, in_classes, reuse_names=True):
        rows = []
        for name in self.classes:
            for number in range(self.draw.randint(2, 3)):
                serial = number if in_classes and reuse_names else len(self.files) if not reuse_names else len(rows)
                inner = f"{self.spelt(name)}/{serial}.jpg" if in_classes else f"{serial}.jpg"
                self.files[posixpath.join(folder, inner)] = image(split, name)
                rows.append((inner, name))
        return rows

    def add_list(self, name, rows, extra_heading=()):
        """Rows of a path, a class and perhaps a split."""
        draw = self.draw
        kinds = ["names"] if self.numbers or name.endswith(".txt") else ["names", "names", "one-hot"]
        if draw.choice(kinds) == "one-hot":
            heading = ["file", *(f"label_{c}" for c in self.classes), *extra_heading]
            table = [heading, *([p, *(str(int(c == k)) for c in self.classes), *rest] for p, k, *rest in rows)]
        else:
            table = [[p, str(self.numbers[k]) if self.numbers else self.spelt(k), *rest] for p, k, *rest in rows]
            draw.shuffle(table)
            table = [["file", "label", *extra_heading], *table] if draw.random() < 0.6 else table
        separator = draw.choice("\t;,")
        cells = ([f'"{cell}"' if separator in cell else cell for cell in row] for row in table)
        self.files[name] = draw.choice(["\n", "\r\n"]).join(map(separator.join, cells))

    def maybe_number(self):
        if self.draw.random() < 0.4:
            self.numbers = {name: number for number, name in enumerate(self.classes)}

    def class_folders(self):
        alone = len(self.splits) == 1 and self.draw.random() < 0.7
        for split in self.splits:
            self.add_images(split, self.draw.choice(["", "images"]) if alone else self.folders[split], in_classes=True)

    def list_for_each_split(self):
        self.maybe_number()
        draw = self.draw
        pooled = draw.random() < 0.3
        pattern = draw.choice(["{}.txt", "{}.csv", "meta/{}.txt", "my_{}.csv", None])
        for split in self.splits:
            folder = "images" if pooled and pattern else self.folders[split]
            rows = self.add_images(split, folder, bool(pattern) and draw.random() < 0.5, reuse_names=not pooled)
            prefix = draw.choice(["", f"{folder}/", f"/home/me/{folder}/"]) if pattern else ""
            name = pattern.format(split.removesuffix("idation")) if pattern else f"{folder}/metadata.csv"
            self.add_list(name, [(prefix + path, label) for path, label in rows])

    def one_table(self):
        self.maybe_number()
        pooled = self.draw.random() < 0.5
        rows = []
        for split in self.splits:
            folder = "images" if pooled else self.folders[split]
            prefix = self.draw.choice(["", f"{folder}/"])
            rows += [(prefix + p, k, split) for p, k in self.add_images(split, folder, False, reuse_names=not pooled)]
        self.add_list(self.draw.choice(["labels.csv", "data.csv", "annotations/all.tsv"]), rows, ["split"])

    def folders_and_list(self):
        self.add_images("train", self.folders["train"], in_classes=True)
        rows = self.add_images("validation", self.folders["validation"], in_classes=False)
        self.add_list(self.draw.choice(["val.txt", "val.csv", "meta/val.txt"]), rows)

    def write(self, root):
        wrapper = self.draw.choice(["", "", "set/", "my test set/v2/"])
        files = {wrapper + name: c.encode() if isinstance(c, str) else c for name, c in self.files.items()}
        packing = self.draw.choice(["set.zip", "set.tar", None])
        if packing:
            return write_files(root, {packing: zip_of(files) if packing == "set.zip" else tar_of(files)}) / packing
        return write_files(root, files)


def test_no_source_is_misread(tmp_path):
    refusals = []
    for seed in SEEDS:
        built = Builder(seed)
        path = built.write(tmp_path / str(seed))
        try:
            source = open_source(path)
        except InputError as error:
            refusals.append(f"{seed}: {error}")
            assert str(path) in str(error)
            continue
        try:
            assert_read_rightly(source, built.files, built.numbers)
        except (AssertionError, InputError) as error:
            error.add_note(f"seed {seed}: {source.reason}; {list(built.files)}")
            raise
    assert len(refusals) < 0.05 * len(SEEDS), "\n".join(refusals)
