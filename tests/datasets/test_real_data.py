import random
import shutil

import numpy as np
import pytest
from PIL import Image

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.datasets.labels import imagenet_synsets
from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.prepare.resizing import resize_to_all
from hvdtrain.datasets.shards.splits import open_split
from hvdtrain.datasets.sources.opening import open_source
from tests.datasets.writers import tar_of, write_files


def validation_labels(root, real_data, label_files, numbers):
    write_files(root, {"ILSVRC2012_img_val.tar": tar_of({f"ILSVRC2012_val_{n:08}.JPEG": b"" for n in numbers})})
    for name in label_files:
        shutil.copy(real_data / "devkit" / name, root)
    source = open_source(root)
    assert tuple(source.class_names) == imagenet_synsets()
    return {int(sample.name[15:23]): sample.label for sample in source.splits["validation"]}


@pytest.mark.long
def test_the_devkit_and_kaggle_agree_on_all_validation_labels(real_data, tmp_path):
    devkit_files = ["meta.mat", "ILSVRC2012_validation_ground_truth.txt"]
    numbers = range(1, 50_001)
    devkit = validation_labels(tmp_path / "devkit", real_data, devkit_files, numbers)
    assert [devkit[number] for number in range(1, 6)] == [65, 970, 230, 809, 516]
    assert len(devkit) == 50_000
    assert validation_labels(tmp_path / "kaggle", real_data, ["LOC_val_solution.csv"], numbers) == devkit
    some = random.Random(0).sample(numbers, 300)
    assert validation_labels(tmp_path / "some", real_data, devkit_files, some) == {n: devkit[n] for n in some}


@pytest.mark.parametrize(
    ("name", "layout", "classes", "splits"),
    [
        ("tiny-imagenet-20.tar.gz", "tiny-imagenet", 20, {"train": 10_000, "validation": 1000}),
        ("cifar10.tar.gz", "class-folders", 10, {"train": 50_000, "validation": 10_000}),
        ("imagenet-photos.tar.gz", "class-folders", 250, {"validation": 250}),
        ("foreign/tf-benchmarks", "inception", 10, {"train": 512, "validation": 128}),
        ("foreign/webdataset-sample.tgz", "webdataset", 10, {"train": 90}),
    ],
)
def test_real_sets_are_recognised(real_data, inspect, name, layout, classes, splits):
    found = inspect(real_data / name)
    assert (found["layout"], found["classes"], found["splits"]) == (layout, classes, splits)


def test_shards_with_labels_from_0_keep_them(real_data, tmp_path):
    in_place = open_split(real_data / "foreign", "tf-benchmarks", "train")
    prepare(real_data / "foreign" / "tf-benchmarks", tmp_path, [32], workers=1)
    assert set(in_place.labels) == set(range(10))
    assert sorted(open_split(tmp_path, "32", "train").labels) == sorted(in_place.labels)


def resized(path):
    return decode_rgb(resize_to_all(path.read_bytes(), [64])[0].content).astype(float)


def test_the_landscapes_are_one_picture(real_data):
    upright, *turned = (resized(real_data / "odd-images" / f"Landscape_{n}.jpg") for n in (1, 3, 6))
    for image in turned:
        assert np.abs(image - upright).mean() < 3 < np.abs(image[::-1, ::-1] - upright).mean()


@pytest.mark.parametrize("name", ["pil_sample_cmyk.jpg", "hopper_gray.jpg", "really_a_png.JPEG"])
def test_odd_files_keep_their_colours(real_data, name):
    import tensorflow as tf

    path = real_data / "odd-images" / name
    result = resized(path)
    reference = Image.fromarray(tf.io.decode_image(path.read_bytes(), channels=3).numpy())
    assert np.abs(result - np.asarray(reference.resize(result.shape[1::-1], Image.Resampling.LANCZOS))).mean() < 3
