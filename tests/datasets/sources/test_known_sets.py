"""Well-known data sets in miniature, after the loaders of torchvision, TFDS and mmpretrain, and Kaggle notebooks."""

import pytest

from hvdtrain.datasets.sources.opening import open_source
from hvdtrain.datasets.sources.readings import Doubt
from hvdtrain.errors import InputError
from tests.datasets.sources.truth import assert_read_rightly, image
from tests.datasets.writers import tar_of, write_files

TRAIN = "train"
VALIDATION = "validation"
THINGS = ("ant", "bee", "cow")
NUMBERS = {name: number for number, name in enumerate(THINGS)}


def entries(pattern, classes, count):
    return [(pattern.format(c=c, k=k, k1=k + 1, n=n), c) for k, c in enumerate(classes) for n in range(count)]


def images(pattern, split, classes=THINGS, count=2):
    """In a pattern, c is the class, k and k1 its number from 0 and from 1, and n the image's number in it."""
    return {name: image(split, split and c) for name, c in entries(pattern, classes, count)}


def lines(pattern, classes=THINGS, count=2):
    return "".join(f"{line}\n" for line, _ in entries(pattern, classes, count))


def others(pattern):
    return {name: "x" for name, _ in entries(pattern, THINGS, 2)}


def food_101():
    return {
        **images("food-101/images/{c}/1{k}{n}.jpg", TRAIN),
        **images("food-101/images/{c}/2{k}{n}.jpg", VALIDATION),
        "food-101/meta/train.txt": lines("{c}/1{k}{n}"),
        "food-101/meta/test.txt": lines("{c}/2{k}{n}"),
        "food-101/meta/classes.txt": lines("{c}", count=1),
        "food-101/meta/labels.txt": lines("{c}", count=1).title(),
        "food-101/meta/train.json": "{}",
    }


def cub_200():
    birds = ("001.Albatross", "002.Auklet")
    return {
        **images("CUB_200_2011/images/{c}/a{n}.jpg", TRAIN, birds),
        **images("CUB_200_2011/images/{c}/b{n}.jpg", VALIDATION, birds),
        "CUB_200_2011/images.txt": lines("1{k}{n} {c}/a{n}.jpg", birds) + lines("2{k}{n} {c}/b{n}.jpg", birds),
        "CUB_200_2011/train_test_split.txt": lines("1{k}{n} 1", birds) + lines("2{k}{n} 0", birds),
        "CUB_200_2011/image_class_labels.txt": lines("1{k}{n} {k1}", birds) + lines("2{k}{n} {k1}", birds),
        "CUB_200_2011/classes.txt": lines("{k1} {c}", birds, 1),
        "attributes.txt": "1 has_bill_shape::curved\n",
    }


def places_365():
    return {
        **images("data_256/a/{c}/0000000{n}.jpg", TRAIN),
        **images("val_256/Places365_val_{k}{n}.jpg", VALIDATION),
        **images("test_256/Places365_test_{k}{n}.jpg", None),
        "places365_train_standard.txt": lines("/a/{c}/0000000{n}.jpg {k}"),
        "places365_val.txt": lines("Places365_val_{k}{n}.jpg {k}"),
        "places365_test.txt": lines("Places365_test_{k}{n}.jpg"),
        "categories_places365.txt": lines("/a/{c} {k}", count=1),
    }


def inaturalist_2021():
    species = ("00000_Animalia_Annelida_Lumbricus_terrestris", "00001_Plantae_Tracheophyta_Quercus_alba")
    files = images("train_mini/{c}/{n}.jpg", TRAIN, species) | images("val/{c}/{n}.jpg", VALIDATION, species)
    return files | images("public_test/{k}{n}.jpg", None) | {"train_mini.json": "{}", "val.json": "{}"}


def caltech_101():
    files = images("101_ObjectCategories/{c}/image_000{n}.jpg", TRAIN, (*THINGS, "BACKGROUND_Google"))
    return files | others("Annotations/{c}/annotation_000{n}.mat")


def caltech_256():
    files = images("256_ObjectCategories/{c}/00{k}_000{n}.jpg", TRAIN, ("001.ak47", "056.dog", "257.clutter"))
    return files | {"256_ObjectCategories/056.dog/greg/RENAME2": "x"}


def eurosat():
    return images("eurosat/2750/{c}/{c}_{n}.jpg", TRAIN, ("AnnualCrop", "Forest", "SeaLake"))


def country_211():
    files = images("country211/train/{c}/{n}.jpg", TRAIN) | images("country211/valid/{c}/{n}.jpg", VALIDATION)
    return files | images("country211/test/{c}/{n}.jpg", None, count=4)


def stanford_dogs():
    files = images("Images/{c}/n{k}_{n}.jpg", TRAIN, ("n02085620-Chihuahua", "n02085782-Japanese_spaniel"))
    return files | others("Annotation/{c}/n{k}_{n}") | {"train_list.mat": "x", "test_list.mat": "x"}


def kaggle_intel_scenes():
    files = images("seg_train/seg_train/{c}/{n}.jpg", TRAIN) | images("seg_test/seg_test/{c}/{n}.jpg", VALIDATION)
    return files | images("seg_pred/seg_pred/{k}{n}.jpg", None)


def kaggle_dog_breeds():
    files = images("train/a{k}f{n}.jpg", TRAIN) | images("test/b{k}f{n}.jpg", None)
    submission = "id,ant,bee,cow\n" + lines("b{k}f{n},0.3,0.3,0.3")
    return files | {"labels.csv": "id,breed\n" + lines("a{k}f{n},{c}"), "sample_submission.csv": submission}


def kaggle_cassava():
    return {
        **images("train_images/1{k}{n}.jpg", TRAIN),
        **images("test_images/2{k}{n}.jpg", None),
        "train.csv": "image_id,label\n" + lines("1{k}{n}.jpg,{k}"),
        "sample_submission.csv": "image_id,label\n" + lines("2{k}{n}.jpg,4"),
        "label_num_to_disease_map.json": "{}",
        "train_tfrecords/ld_train00-1338.tfrec": "x",
    }


def stanford_cars():
    files = images("cars_train/0{k}{n}.jpg", TRAIN) | images("cars_test/0{k}{n}.jpg", VALIDATION)
    return files | {"devkit/cars_train_annos.mat": "x", "devkit/cars_meta.mat": "x"}


def flowers_102():
    return images("flowers-102/jpg/image_0{k}{n}.jpg", TRAIN) | {"flowers-102/imagelabels.mat": "x"}


def oxford_pets():
    files = images("images/{c}_{n}.jpg", TRAIN) | images("annotations/trimaps/{c}_{n}.png", None)
    return files | {"annotations/trainval.txt": lines("{c}_{n} {k1} 1 {k1}")}


def fgvc_aircraft():
    files = images("data/images/1{k}{n}.jpg", TRAIN) | images("data/images/2{k}{n}.jpg", VALIDATION)
    for level, label in ("variant", "{c}"), ("family", "insect"):
        files[f"data/images_{level}_train.txt"] = lines(f"1{{k}}{{n}} {label}")
        files[f"data/images_{level}_val.txt"] = lines(f"2{{k}}{{n}} {label}")
    return files


def dtd():
    files = images("dtd/images/{c}/a{n}.jpg", TRAIN) | images("dtd/images/{c}/b{n}.jpg", VALIDATION)
    for fold, (first, second) in enumerate(["ab", "ba"], 1):
        files[f"dtd/labels/train{fold}.txt"] = lines(f"{{c}}/{first}{{n}}.jpg")
        files[f"dtd/labels/val{fold}.txt"] = lines(f"{{c}}/{second}{{n}}.jpg")
    return files


def sun_397():
    scenes = ("a/abbey", "a/airport/indoor", "b/bakery/indoor", "b/barn")
    return images("SUN397/{c}/sun_{n}.jpg", TRAIN, scenes) | {"SUN397/ClassName.txt": lines("/{c}", scenes, 1)}


def inaturalist_2018():
    return images("train_val2018/{c}/{n}.jpg", TRAIN, ("Aves/2912", "Aves/2913", "Fungi/5301"))


def gtsrb():
    files = images("GTSRB/Training/{c}/0000{n}_00000.ppm", TRAIN, ("00000", "00001"))
    return files | images("GTSRB/Final_Test/Images/000{k}{n}.ppm", None) | {"GT-final_test.csv": "Filename;ClassId\n"}


@pytest.mark.parametrize(
    "build",
    [
        *(food_101, cub_200, places_365, inaturalist_2021, caltech_101, caltech_256, eurosat, country_211),
        *(stanford_dogs, gtsrb, kaggle_intel_scenes, kaggle_dog_breeds, kaggle_cassava),
    ],
)
def test_it_is_read_as_downloaded(tmp_path, build):
    files = build()
    numbers = NUMBERS if build in (places_365, kaggle_cassava) else None
    assert_read_rightly(open_source(write_files(tmp_path, files)), files, numbers)


def test_imagenet_21k_is_read_from_its_tar_of_tars(tmp_path):
    wnids = ("n00007846", "n02084071")
    files = images("{c}_{n}.JPEG", TRAIN, wnids)
    tars = {f"winter21_whole/{w}.tar": tar_of({n: files[n] for n in files if w in n}) for w in wnids}
    assert_read_rightly(open_source(write_files(tmp_path, {"all.tar.gz": tar_of(tars, "gz")}) / "all.tar.gz"), files)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (fgvc_aircraft, "several lists for a split"),
        (dtd, "several lists for a split"),
        (sun_397, "the classes may be the folders such as a, or those inside them"),
        (inaturalist_2018, "the classes may be the folders such as Aves, or those inside them"),
    ],
)
def test_one_of_the_offered_readings_is_right(tmp_path, build, cause):
    files = build()
    with pytest.raises(Doubt, match=cause) as refusal:
        open_source(write_files(tmp_path, files))
    reading = refusal.value.readings[0 if build is dtd else 1]
    flags = dict(zip(reading[::2], reading[1::2], strict=True))
    layout = flags.pop("--layout", None)
    assert_read_rightly(open_source({flag[2:]: tmp_path / path for flag, path in flags.items()}, layout), files)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (stanford_cars, "cars_train: its images are not in class folders"),
        (flowers_102, "jpg are not in class folders, and no list that can be read gives their labels"),
        (oxford_pets, "annotations, images is read as a class, but sounds like a place"),
    ],
)
def test_labels_in_a_form_of_its_own_are_refused(tmp_path, build, cause):
    with pytest.raises(InputError, match=cause):
        open_source(write_files(tmp_path, build()))
