"""Loads the user's own loss, task, augmentations and metrics, and tests each one before training starts.

Each test runs on fixed inputs and returns a few numbers. A run stores these numbers as a fingerprint, so that it can
detect edited code when it resumes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.engine.batch import Hyperparameters, MicroBatch
from hvdtrain.engine.step import UPDATE_METRICS
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.input.augmentation.effects import UserAugmentation
from hvdtrain.input.augmentation.mixing import Mix
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy import user_code
from hvdtrain.strategy.table import Table
from hvdtrain.tasks.classification import Classification, LossFunction, accuracies, class_logits, probabilities_of
from hvdtrain.tasks.evaluation import UserMetric

Fingerprints = dict[str, list[float]]  # by role and name, as in `loss my_module:my_loss`

_SAMPLES = 7  # unlikely to equal a class count or an image side, so that wrong shapes are detected
_AUGMENTATION_SEEDS = 16


class UserTask(Task):
    """Wraps the user's task. It always passes logits for at least two classes, and adds top-1 and top-5 metrics."""

    def __init__(self, name: str, classes: int, options: dict[str, Any]) -> None:
        found = user_code.load(name, "task")
        with user_code.blaming("task", name):
            self.own = found if isinstance(found, Task) else found(classes, **options)
        if not isinstance(self.own, Task):
            raise InputError(
                f"task {name}: gave a {type(self.own).__name__}. It should be a subclass of hvdtrain.Task."
            )

    def frozen_outputs(self, batch: MicroBatch) -> list[tf.Tensor]:
        return list(self.own.frozen_outputs(batch))

    def model_inputs(self, normalised: tf.Tensor, batch: MicroBatch) -> tf.Tensor:
        return self.own.model_inputs(normalised, batch)

    def loss(self, outputs: tf.Tensor, batch: MicroBatch, *frozen_outputs: tf.Tensor) -> tf.Tensor:
        return self.own.loss(class_logits(outputs), batch, *frozen_outputs)

    def metrics(self, outputs: tf.Tensor, batch: MicroBatch) -> dict[str, tf.Tensor]:
        own = self.own.metrics(class_logits(outputs), batch)
        if taken := own.keys() & {*user_code.RESERVED_FIELDS, *UPDATE_METRICS}:
            raise ValueError(f"its metric {min(taken)!r} has the name of a field of the log")
        return accuracies(outputs, batch.labels) | own


def load_loss(name: str) -> LossFunction:
    """Returns the user's loss. Keras's own losses expect probabilities unless they are told otherwise."""
    function = user_code.load(name, "loss")
    if getattr(function, "from_logits", True) is False:
        raise InputError(f"loss {name}: expects probabilities, and it is given logits. Make it with from_logits=True.")
    with user_code.blaming("loss", name):
        takes_the_flag = "from_logits" in inspect.signature(function).parameters
    return functools.partial(function, from_logits=True) if takes_the_flag else function


def try_user_parts(table: Table, spec: ModelSpec, task: Task, xla: bool) -> Fingerprints:
    """Tests each piece of the user's code and returns the fingerprints.

    If a piece is faulty, the error gives its name and its place in the table."""
    fingerprints = {}
    for (role, name), path in table.user_code().items():
        with table.blaming(*path), user_code.blaming(role, name), tf.device("/CPU:0"):
            trial: Callable[[], list[float]]
            if role == "augment":
                trial = functools.partial(_try_augmentation, name, table.phases[int(path[1])].image_size)
            elif role == "metric":
                trial = functools.partial(_try_metric, name, spec)
            elif role in ("loss", "task"):
                tried = task if role == "task" else Classification(spec.multi_label, load_loss(name))
                trial = _task_trial(f"{role} {name}", tried, spec, table.phases[0].image_size, xla)
            else:
                continue
            fingerprints[f"{role} {name}"] = trial()
            if trial() != fingerprints[f"{role} {name}"]:
                source = "the rng that it is given" if role == "augment" else "tf.random.stateless_* and batch.seed"
                advice = "" if role in ("loss", "metric") else f" Draw random numbers only with {source}."
                raise InputError(
                    f"{role} {name}: gave two results for the same input, so a run could not resume exactly.{advice}"
                )
    return fingerprints


def _task_trial(
    title: str, task: Task, spec: ModelSpec, image_size: tuple[int, int], xla: bool
) -> Callable[[], list[float]]:
    """Returns a function that runs the task as the step does, in a graph or under XLA."""
    random = np.random.RandomState(0)  # NumPy promises that its numbers never change
    shape: tuple[Any, ...] = (*image_size, 3) if spec.takes_images else spec.input_shape
    inputs = random.randint(256, size=(_SAMPLES, *shape)).astype(np.uint8 if spec.takes_images else np.float32)
    logits = tf.constant(3 * random.standard_normal((_SAMPLES, spec.classes)), tf.float32)
    hyperparameters = Hyperparameters(0.1, 0.9, 0.0, 0.0, 0.0, 0.0, _SAMPLES)
    arrays = inputs, _some_labels(spec, _SAMPLES), np.int64(0), np.array(Mix(), "f4"), np.array(hyperparameters, "f4")
    batch = MicroBatch(*map(tf.constant, (*arrays, np.arange(_SAMPLES))))

    @tf.function(jit_compile=xla, autograph=False)
    def run(logits: tf.Tensor, batch: MicroBatch) -> dict[str, tf.Tensor]:
        shown = task.model_inputs(tf.cast(batch.inputs, tf.float32) / 128 - 1, batch)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = tf.convert_to_tensor(task.loss(logits, batch, *task.frozen_outputs(batch)))
        if (gradient := tape.gradient(losses, logits)) is None:
            raise InputError(f"{title}: the loss has no gradient with respect to the logits.")
        metrics = {f"the metric {name}": values for name, values in task.metrics(logits, batch).items()}
        return {"the loss": losses, "the loss's gradient": gradient, "the model's input": shown, **metrics}

    def trial() -> list[float]:
        results = {what: tensor.numpy() for what, tensor in run(logits, batch).items()}
        shapes = {"the loss's gradient": tuple(logits.shape), "the model's input": inputs.shape}
        for what, values in results.items():
            if np.shape(values) != (wanted := shapes.get(what, (_SAMPLES,))):
                raise InputError(
                    f"{title}: for {_SAMPLES} samples, {what} has the shape {np.shape(values)}, not {wanted}."
                )
            if not np.isfinite(values).all():
                raise InputError(f"{title}: {what} is NaN or infinite for ordinary logits.")
        if results["the loss"].dtype != np.float32:
            raise InputError(f"{title}: the loss is {results['the loss'].dtype}, not float32.")
        return [*results["the loss"].tolist(), _projection(results["the model's input"])]

    return trial


def _try_augmentation(name: str, image_size: tuple[int, int]) -> list[float]:
    augment = UserAugmentation(name)
    image = np.random.RandomState(0).randint(256, size=(*image_size, 3)).astype(np.uint8)
    return [_projection(augment(image.copy(), seed) / 128 - 1) for seed in range(_AUGMENTATION_SEEDS)]


def _try_metric(name: str, spec: ModelSpec) -> list[float]:
    """Tests a metric on labels that include every class, unless there are thousands of classes."""
    count = min(4 * spec.classes, 4000)
    logits = np.random.RandomState(0).standard_normal((count, spec.classes)).astype(np.float32)
    value = UserMetric(name)(_some_labels(spec, count), probabilities_of(logits, spec.multi_label).numpy())
    if value is None:
        raise InputError(f"metric {name}: is NaN or infinite for ordinary probabilities.")
    return [value]


def _some_labels(spec: ModelSpec, count: int) -> np.ndarray:
    labels = np.arange(count) % spec.classes
    return (labels[:, None] == np.arange(spec.classes)).astype(np.int64) if spec.multi_label else labels


def _projection(values: np.ndarray) -> float:
    """Returns a random projection: one number that depends on every value and on its position."""
    return float(values.ravel() @ np.random.RandomState(1).uniform(-1, 1, values.size) / np.sqrt(values.size))
