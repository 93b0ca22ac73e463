"""RandAugment and erasing as a GPU run computes them, against the host's."""

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.input.augmentation import device_effects, device_operations
from hvdtrain.input.augmentation import operations as op
from hvdtrain.input.augmentation.effects import apply_effects, effect_draws
from hvdtrain.strategy.table import Phase
from tests.input.test_effects import PIXELS


def phase_with(**effects):
    return Phase.model_validate({"epoch": [0, 1], "lr": 0.1, "batch_size": 1, "image_size": [48, 64], **effects})


def on_both(phase, count):
    draws = np.random.default_rng(0).random((count, effect_draws(phase)))
    images = np.stack([np.roll(PIXELS, shift, 0)[:48] for shift in range(count)])
    on_host = np.stack([apply_effects(phase, image.copy(), own) for image, own in zip(images, draws, strict=True)])
    on_device = device_effects.apply(phase, *map(tf.constant, (images, *device_effects.orders(phase, draws))))
    assert (on_host != images).mean() > 0.05
    return on_host.astype(int), on_device.numpy()


@pytest.mark.parametrize(("increasing", "magnitude"), [(False, 20), (True, 7)])
def test_one_layer_is_within_two_levels_of_the_hosts(increasing, magnitude):
    settings = {"layers": 1, "magnitude": magnitude, "magnitude_std": 3, "increasing": increasing, "probability": 0.9}
    on_host, on_device = on_both(phase_with(randaugment=settings), 200)
    assert np.abs(on_host - on_device).max() <= 2


def test_layers_and_erasing_follow_each_other_as_on_the_host():
    on_host, on_device = on_both(phase_with(randaugment={"increasing": True}, random_erasing=0.5), 100)
    assert np.abs(on_host - on_device).mean() < 0.2


def test_erasing_gives_the_hosts_very_noise():
    on_host, on_device = on_both(phase_with(random_erasing=0.7), 20)
    assert (on_host == on_device).all()


def test_the_trial_names_an_operation_that_is_wrong(monkeypatch):
    phases = [phase_with(randaugment={})]
    assert device_effects.disagreement(phases) is None
    monkeypatch.setitem(device_operations._ON_DEVICE, op.brightness, lambda levels, *_: levels)
    monkeypatch.setattr(device_effects, "_program", device_effects._program.__wrapped__)
    assert device_effects.disagreement(phases) == "these gave other pixels: brightness"
