"""By default, evaluation shows objects as the last phase does."""

import numpy as np
import pytest

from hvdtrain.input.augmentation.crops import CROP_DRAWS, random_windows
from hvdtrain.input.views import crop_and_resize
from hvdtrain.strategy.loading import load_table, stored_table, table_from_values
from hvdtrain.strategy.overrides import Overrides, as_the_run_began, override, with_model_of_weights
from hvdtrain.strategy.table import View

PHASE = {"epoch": [0, 1], "lr": 0.1, "batch_size": 4, "image_size": 32}


def table_of(phase=None, **keys):
    return table_from_values({"phases": [PHASE | (phase or {})], **keys})


def crop_of(table):
    return table.eval.crop, table.eval.crop_fraction


@pytest.mark.parametrize("shape", [(120, 240), (250, 100), (200, 200)])
@pytest.mark.parametrize(
    "phase",
    [{}, {"crop_area": 1}, {"crop_area": 0.9}, {"crop_canvas": "square"}, {"image_size": [24, 48]}],
    ids=str,
)
def test_evaluation_stretches_a_picture_as_training_does(shape, phase):
    table = table_of(phase)
    height, width = size = table.phases[0].image_size
    draws = np.random.default_rng(0).random((500, CROP_DRAWS))
    windows = random_windows(np.tile(shape, (500, 1)), table.phases[0], draws)
    trained = np.median((width / windows[:, 3]) / (height / windows[:, 2]))

    picture = np.zeros((*shape, 3), np.uint8)
    picture[shape[0] // 2 - 20 : shape[0] // 2 + 20, shape[1] // 2 - 20 : shape[1] // 2 + 20] = 255
    square = crop_and_resize(table.eval.view(), picture, size).numpy()[..., 0] / 255
    evaluated = square[height // 2].sum() / square[:, width // 2].sum()
    assert 0.74 < trained / evaluated < 1.35  # the range of crop_aspect


@pytest.mark.parametrize(
    ("area", "crop"),
    [(0.08, ("center", 0.8)), (0.62, ("center", 0.9)), (1, ("squash", 1)), ([0.1, 0.25], ("center", 0.5))],
)
def test_evaluation_keeps_about_as_much_as_a_training_crop(area, crop):
    assert crop_of(table_of({"crop_area": area})) == crop


def test_the_default_follows_set_and_yields_to_the_table():
    assert crop_of(override(table_of(), Overrides(set=["every_phase.crop_area=1"]))) == ("squash", 1)
    assert crop_of(table_of({"crop_area": 1}, eval={"crop": "rect"})) == ("rect", 1)
    assert crop_of(load_table("imagenet-104min")) == ("squash", 0.8)


@pytest.mark.parametrize(
    ("phase", "of_weights", "crop"),
    [
        ({}, ("snapped", 0.875), ("snapped", 0.875)),
        ({}, ("squash", 1), ("center", 0.8)),
        ({"crop_area": 1}, ("center", 0.875), ("squash", 1)),
    ],
)
def test_pretrained_weights_bring_their_crop_only_where_it_suits_training(phase, of_weights, crop):
    view = View(image_size=224, crop=of_weights[0], crop_fraction=of_weights[1])
    assert crop_of(with_model_of_weights(table_of(phase), "resnet18", view)) == crop


def test_a_resumed_run_keeps_its_defaults_until_the_table_says_otherwise():
    began = table_of(eval={"crop": "squash"}).to_json()
    del began["bn_statistics"]
    stored = stored_table(began)
    resumed = as_the_run_began(table_of(), stored)
    assert resumed.to_json() == stored.to_json() and resumed.bn_statistics == "moving"
    assert crop_of(as_the_run_began(table_of(eval={"crop": "center"}), stored)) == ("center", 0.8)
    assert crop_of(as_the_run_began(table_of({"crop_area": 0.62}), stored)) == ("center", 0.9)
