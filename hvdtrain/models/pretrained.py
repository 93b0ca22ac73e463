"""Loads pretrained weights from any source, with our tensor names and the preprocessing they were trained with."""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from hvdtrain.datasets.class_matching import UnmatchedClasses, match_classes, shared_classes
from hvdtrain.errors import InputError
from hvdtrain.locations import user_path
from hvdtrain.models.hub.files import CONFIG_FILE, WEIGHTS_FILE
from hvdtrain.models.hub.reading import read_model
from hvdtrain.models.keras_weights import read_keras_weights
from hvdtrain.models.registry import ARCHITECTURES, build_model
from hvdtrain.models.resnet import BLUR_SUFFIX
from hvdtrain.models.spec import ModelSpec
from hvdtrain.models.tensors import assign, check_fit, head_of, tensors_of
from hvdtrain.runs.checkpoint import Checkpoint
from hvdtrain.runs.checkpoint_store import open_checkpoints
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.model_names import FROM_WEIGHTS, is_keras_source
from hvdtrain.strategy.table import View
from hvdtrain.strategy.user_code import require_named_by_user
from hvdtrain.terminal import say


@dataclass(frozen=True)
class Pretrained:
    source: str
    spec: ModelSpec
    tensors: dict[str, np.ndarray]
    view: View
    precision: str = "fp32"
    fingerprint: dict[str, Any] | None = None  # the fingerprint of the user's model function when the run began

    def model(self, precision: str = "fp32") -> keras.Model:
        model = build_model(self.spec, precision)
        assign(model, self.tensors, self.source)
        return model

    def require_classes(self) -> None:
        if not self.spec.classes:
            raise InputError(
                f"{self.source}: has no head, so it knows no classes. Fine-tune it first, and name that run."
            )


def from_checkpoint(checkpoint: Checkpoint, source: str) -> Pretrained:
    state = checkpoint.state
    spec = ModelSpec.from_json(state.model)
    if spec.projection:  # the data's classes only served to score the features
        spec = replace(spec, class_names=(), multi_label=False)
    view = stored_table(state.table).eval.view()
    return Pretrained(source, spec, checkpoint.weights_for_use(), view, state.precision, state.data.get("model"))


def load_pretrained(source: str, target: ModelSpec | None = None) -> Pretrained:
    """Loads pretrained weights from a run, a weights file, Keras or the Hugging Face Hub.

    Keras's weight files do not say which model they are for, so they need a `target`. Without a `target`, the weights
    determine the model. If that model is a user's function, the user must have named it as trusted code."""
    path = user_path(source)
    if is_keras_source(source):
        if target is None:
            raise InputError(f"--pretrained {source}: give --model too, to say which model these weights are for.")
        return Pretrained(source, *read_keras_weights(source, target))
    if path.is_dir() and not any((path / name).exists() for name in (WEIGHTS_FILE, CONFIG_FILE)):
        pretrained = from_checkpoint(next(open_checkpoints(path)), source)
        if target is None:
            require_named_by_user(pretrained.spec.name, f"pretrained {source}")
        return pretrained
    try:
        return Pretrained(source, *read_model(source))
    except InputError as error:
        raise InputError(f"pretrained {source}: {error}") from error


def spec_for_weights(wanted: ModelSpec, pretrained: Pretrained) -> ModelSpec:
    """Returns `wanted` with the architecture and normalisation that the weights need.

    Options that are set in `wanted` take precedence over those of the weights."""
    old = pretrained.spec
    is_left_open = wanted.name == FROM_WEIGHTS or (wanted.name, old.name) == ("MobileNetV2", "mobilenet_v2")
    if is_left_open or (wanted.name == old.name and (old.name in ARCHITECTURES or not wanted.options)):
        wanted = replace(wanted, name=old.name, options=old.options | wanted.options)
    elif old.name in ARCHITECTURES and ":" not in wanted.name:
        raise InputError(
            f"pretrained {pretrained.source} holds a {old.name}, and the model is {wanted.name}. "
            "Leave the model out, and the weights choose it."
        )
    return replace(wanted, normalisation=old.normalisation, bn_epsilon=old.bn_epsilon)


def transplant(pretrained: Pretrained, model: keras.Model, spec: ModelSpec) -> dict[str, np.ndarray]:
    """Returns the model's tensors with their values taken from `pretrained`.

    A class that the pretrained head lacks keeps its freshly initialised weights."""
    own = tensors_of(model)
    old = pretrained.spec
    (head_path, head) = head_of(model)
    order = _order_of_outputs(old, spec, head) if old.embedding == spec.embedding else None
    new_parts = ["embedding/"] if old.embedding != spec.embedding else []
    if order is None:
        new_parts.append(head_path)
        own |= _head_with_shared_classes(pretrained, own, head_path, spec)

    def carried(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        is_constant = f"{BLUR_SUFFIX}/kernel"
        return {k: v for k, v in tensors.items() if not k.startswith(tuple(new_parts)) and not k.endswith(is_constant)}

    check_fit(carried(own), carried(pretrained.tensors), f"pretrained {pretrained.source}")
    tensors = own | carried(pretrained.tensors)
    if order is not None and order != sorted(order):
        say(f"{pretrained.source} has the same classes in another order: its head is kept, and reordered.")
        tensors |= {name: tensor[..., order] for name, tensor in tensors.items() if name.startswith(head_path)}
    return tensors


def _head_with_shared_classes(
    pretrained: Pretrained, fresh: dict[str, np.ndarray], head_path: str, new: ModelSpec
) -> dict[str, np.ndarray]:
    """Returns the new head's tensors, with the old head's weights for each class that both have."""
    old = pretrained.spec
    head = {name: tensor.copy() for name, tensor in fresh.items() if name.startswith(head_path)}
    is_alike = (old.embedding, old.multi_label, new.projection) == (new.embedding, new.multi_label, None) and all(
        it.shape[-1] == new.classes and np.shape(pretrained.tensors.get(name, ())) == (*it.shape[:-1], old.classes)
        for name, it in head.items()
    )
    if shared := shared_classes(new.class_names, old.class_names) if is_alike else {}:
        for name, tensor in head.items():
            tensor[..., list(shared)] = pretrained.tensors[name][..., list(shared.values())]
        say(f"{pretrained.source} knows {len(shared)} of the {new.classes} classes: the head keeps their weights.")
    else:
        found = f"another head ({old.classes} classes)" if old.classes else "no head"
        say(f"{pretrained.source} has {found}: starting a new one for {new.projection or new.classes}.")
    return head


def _order_of_outputs(old: ModelSpec, new: ModelSpec, head: keras.Layer) -> list[int] | None:
    """Returns the index of the old head's output for each new class, or None if the old head cannot be reused."""
    if old.classes != new.classes or new.projection:
        return None
    try:
        order = match_classes(new.class_names, old.class_names).outputs.tolist()
    except UnmatchedClasses:
        return None
    if sorted(order) != list(range(old.classes)):
        return None
    has_column_per_class = (
        isinstance(head, keras.layers.Dense | keras.layers.Conv2D) and head.kernel.shape[-1] == new.classes
    )
    return order if has_column_per_class or order == sorted(order) else None
