"""Scores a new run's teacher on a few training images, since the student learns its mistakes too."""

import numpy as np
import tensorflow as tf

from hvdtrain.datasets.images import decode_rgb
from hvdtrain.engine.engine import Engine
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.input.views import crop_and_resize
from hvdtrain.strategy.table import View

_IMAGES = 128  # enough to tell the score to within about 4 points
_BATCH = 16


def describe_teacher(engine: Engine) -> str | None:
    """Returns a line with the teacher's top-1 at the student's smallest size. None without a teacher or images."""
    job = engine.job
    phase = min(job.plan.phases, key=lambda it: it.settings.image_size)
    split = job.training_split(phase)
    if not engine.teaching or not split:
        return None
    size = phase.settings.image_size
    view = View(image_size=size, crop="center", crop_fraction=1)
    indices = np.arange(min(split.count, _IMAGES))
    crops = np.stack([crop_and_resize(view, decode_rgb(jpeg), size) for jpeg in split.read(indices)])
    teacher = tf.function(engine.teaching.logits, jit_compile=engine.execution.xla, autograph=False)
    unmixed = tf.constant(Mix(), tf.float32)
    logits = [teacher(tf.constant(crops[start : start + _BATCH]), unmixed) for start in indices[::_BATCH]]
    answers = np.concatenate(logits).argmax(axis=1)
    targets = split.targets(indices)
    top1 = np.mean(targets[indices, answers] if split.is_multi_label else targets == answers)
    line = f"The teacher has {top1:.0%} top-1 on {len(indices)} training images of {size[0]}x{size[1]} px"
    if (own := engine.teaching.image_size) and own != size:
        line += f", scaled to its own {own[0]}x{own[1]}"
    if top1 < 0.5:
        line += ". Most of what it teaches is wrong: fine-tune it on this data at this size first, and name that run"
    return line + "."
