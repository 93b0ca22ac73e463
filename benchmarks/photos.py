"""A prepared set of any size, made of a few photos."""

import itertools
import shutil

from PIL import Image, ImageOps

from hvdtrain.datasets.prepare.pipeline import prepare
from hvdtrain.datasets.sources.trees import list_images

CLASSES = 250


def prepare_photos(photos, destination, training_images):
    """Each photo is in the training split as often as it takes.

    The validation split has each one mirrored, because `prepare` leaves out the training copies of its pictures.
    """
    files = list(list_images([photos]))
    source = destination.with_name(f"{destination.name}-source")
    classes = min(CLASSES, len(files), training_images)
    for split, count in (("train", training_images), ("val", min(len(files), training_images))):
        for number, photo in zip(range(count), itertools.cycle(files), strict=False):
            (folder := source / split / f"{number % classes:03}").mkdir(parents=True, exist_ok=True)
            if split == "train":
                shutil.copy(photo, folder / f"{number}.jpg")
            else:
                ImageOps.mirror(Image.open(photo).convert("RGB")).save(folder / f"{number}.jpg", quality=90)
    prepare(source, destination)
    shutil.rmtree(source)
