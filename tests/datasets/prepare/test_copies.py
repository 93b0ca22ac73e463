"""No picture is on both sides, and a picture keeps its side."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from hvdtrain.datasets.prepare.neighbours import near_pairs
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.prepare.stored import examples_of
from hvdtrain.errors import InputError
from tests.datasets.writers import encode, write_files


def scene(seed, size=(160, 120)):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.BICUBIC)


def turned_by_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(image.transpose(Image.ROTATE_90), exif=exif, quality=90)


COPIES = {
    "same bytes": lambda image: encode(image, "PNG"),
    "poor jpeg": lambda image: encode(image, quality=60),
    "webp": lambda image: encode(image, "WEBP", quality=80),
    "half the size": lambda image: encode(image.resize((image.width // 2, image.height // 2)), quality=85),
    "enlarged": lambda image: encode(image.resize((image.width * 2, image.height * 2), Image.LANCZOS)),
    "squashed": lambda image: encode(image.resize((112, 112)), quality=90),
    "grey": lambda image: encode(image.convert("L"), quality=90),
    "turned by exif": turned_by_exif,
}


def scenes(folder, seeds):
    return {f"{folder}/{seed}.png": encode(scene(seed), "PNG") for seed in seeds}


def sides(dest):
    return {example.name.rpartition("/")[2]: split for split, example in examples_of(dest)}


@pytest.mark.parametrize("kind", COPIES)
def test_the_training_copy_is_left_out_and_validation_stays_whole(tmp_path, kind):
    files = scenes("train/a", range(5)) | scenes("train/b", range(5, 10)) | scenes("val/a", [20, 21])
    files["train/b/copy.jpg"] = COPIES[kind](scene(20))
    manifest = prepare(write_files(tmp_path / "source", files), tmp_path / "data", [128])
    assert manifest.splits == {"train": 10, "validation": 2}
    assert "copy.jpg" not in sides(tmp_path / "data")
    assert "a copy of the validation image" in str(manifest.left_out)


def test_frames_that_differ_by_a_small_object_are_not_copies(tmp_path):
    def frame(left):
        image = scene(0)
        image.paste((255, 255, 255), (left, 50, left + 8, 58))
        return encode(image, quality=90)

    files = {f"train/at{left}/0.jpg": frame(left) for left in (10, 40, 70)} | {"val/at70/100.jpg": frame(100)}
    assert prepare(write_files(tmp_path / "source", files), tmp_path / "data", [120]).splits["train"] == 3


def test_a_set_that_is_its_own_validation_is_refused(tmp_path):
    files = scenes("train/a", [0]) | scenes("train/b", [1]) | scenes("val/a", [0]) | scenes("val/b", [1])
    source = write_files(tmp_path / "source", files)
    with pytest.raises(InputError, match="every training image is a copy"):
        prepare(source, tmp_path / "data", [64])


def test_real_photos_lose_their_copies_and_nothing_else(photos, tmp_path):
    originals = sorted(photos.glob("val/*/*"))
    files = {f"train/b/{file.name}": file.read_bytes() for file in originals[100:]}
    kinds = list(COPIES.values())
    for number, file in enumerate(originals[:100]):
        image = Image.open(io.BytesIO(file.read_bytes())).convert("RGB")
        files[f"val/b/{file.name}"] = file.read_bytes()
        files[f"train/a/copy{number}.jpg"] = kinds[number % len(kinds)](image)
    prepare(write_files(tmp_path / "source", files), tmp_path / "data", [160])
    assert set(sides(tmp_path / "data")) == {file.name for file in originals}


def test_the_cut_keeps_all_copies_of_a_picture_together(tmp_path):
    files = {
        f"{'ab'[seed % 2]}/{seed}-{kind}.jpg": copy(scene(seed)) for seed in range(12) for kind, copy in COPIES.items()
    }
    prepare(write_files(tmp_path / "source", files), tmp_path / "data", [96], val_fraction=0.3)
    placed = {(name.partition("-")[0], split) for name, split in sides(tmp_path / "data").items()}
    assert len(placed) == 12
    assert sum(split == "validation" for _, split in placed) == 4


@pytest.mark.parametrize("count", [10, 80])
@pytest.mark.parametrize("way", ["new folder", "overwrite", "other machine"])
def test_a_picture_keeps_its_side_when_the_set_grows(tmp_path, index_cache, count, way):
    source = write_files(tmp_path / "source", scenes("b", range(count)) | scenes("c", range(100, 100 + count)))
    prepare(source, tmp_path / "data", [32], val_fraction=0.2)
    before = sides(tmp_path / "data")
    write_files(source, scenes("a", range(200, 210)) | scenes("b", range(300, 330)))
    if way != "new folder":
        shutil.rmtree(index_cache / "cuts")
    dest = tmp_path / ("data" if way == "overwrite" else "grown")
    earlier_set = tmp_path / "data" if way == "other machine" else None
    prepare(source, dest, [32], val_fraction=0.2, overwrite=True, earlier_set=earlier_set)
    after = sides(dest)
    assert before.items() < after.items()
    assert "validation" in {after[f"{seed}.png"] for seed in range(200, 210)}


def test_near_thumbnails_are_found_among_many_with_few_pairs():
    random = np.random.default_rng(0)
    thumbnails = random.integers(5, 250, (20_200, 64)).astype(np.uint8)
    thumbnails[20_000:] = thumbnails[:200] + random.integers(-2, 3, (200, 64))
    pairs = near_pairs(thumbnails, np.arange(20_000, 20_200), np.arange(20_000), 3)
    assert sorted(pairs.tolist()) == [[20_000 + row, row] for row in range(200)]
    rows = np.arange(5000)
    assert len(near_pairs(np.full((5000, 64), 9, np.uint8), rows, rows, 3)) <= 12 * len(rows)
