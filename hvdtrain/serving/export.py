"""Exports a SavedModel for TensorFlow Serving, with `.keras` files beside it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

from hvdtrain.datasets.imagenet import display_name
from hvdtrain.errors import InputError
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.serving.graph_decoding import decode_upright
from hvdtrain.serving.preprocessing import PREPROCESSING_FILE, as_evaluated, preprocessing_text, shown_shape
from hvdtrain.serving.staging import staging_folder
from hvdtrain.stores.path import StorePath
from hvdtrain.stores.transfers import written_through_disk
from hvdtrain.tasks.classification import class_logits, probabilities_of

Folder = TypeVar("Folder", bound=Path)

_TOP_K = 5
_Head = Callable[[tf.Tensor], dict[str, tf.Tensor]]


def export(trained: Pretrained, out_dir: Path) -> Path:
    """Writes the next numbered version in `out_dir`, as TensorFlow Serving expects, and returns it."""
    standalone = Standalone(trained)
    module = tf.Module()
    module.weights = [variable.value for variable in standalone.variables]
    signatures = _signatures(trained, standalone)

    def write(folder: Path) -> None:
        tf.saved_model.save(module, str(folder), signatures)
        standalone.save(folder)
        (folder / PREPROCESSING_FILE).write_text(preprocessing_text(trained, {}))

    try:
        if isinstance(out_dir, StorePath):
            written_through_disk(version := _next_version(out_dir), write, last="saved_model.pb")
            return version
        with staging_folder(out_dir) as staged:
            write(staged)
            return staged.rename(_next_version(out_dir))
    except (OSError, tf.errors.OpError) as error:  # TensorFlow's own file errors are not OSErrors
        raise InputError(f"{out_dir}: cannot be written: {_cause(error)}. Nothing was exported.") from error


def _next_version(out_dir: Folder) -> Folder:
    versions = [int(entry.name) for entry in out_dir.iterdir() if entry.name.isdecimal()]
    return out_dir / str(max(versions, default=0) + 1)


def _cause(error: Exception) -> str:
    if isinstance(error, tf.errors.OpError):
        return error.message.rpartition("; ")[2].partition(" [Op:")[0].strip()  # drops the operation and the path
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)


def _signatures(trained: Pretrained, standalone: Standalone) -> dict[str, tf.types.experimental.ConcreteFunction]:
    spec = trained.spec
    view = trained.view
    names = [name.encode(errors="backslashreplace") for name in spec.class_names]
    display_names = [display_name(name).encode(errors="backslashreplace") for name in spec.class_names]

    def classify(outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = class_logits(outputs)
        probabilities = probabilities_of(logits, spec.multi_label)
        top = tf.math.top_k(probabilities, min(_TOP_K, spec.classes))
        return {
            "logits": logits,
            "probabilities": probabilities,
            "top_labels": top.indices,
            "top_names": tf.gather(names, top.indices),
            "top_display_names": tf.gather(display_names, top.indices),
            "top_probabilities": top.values,
        }

    def embed(outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"embedding": outputs}

    def signature(head: _Head, given: tf.TensorSpec, to_image: Callable[[tf.Tensor], tf.Tensor] | None) -> object:
        model = standalone.classifier if head is classify else standalone.features
        assert model is not None

        def run(batch: tf.Tensor) -> tf.Tensor:
            return model(tf.cast(batch, tf.float32), training=False)

        def serve(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            if to_image is None:
                return head(run(inputs))

            def shown(one: tf.Tensor) -> tf.Tensor:
                return as_evaluated(view, to_image(one))

            if view.crop == "rect":  # the images of one request differ in shape, so each is run separately
                row = tf.TensorSpec(model.outputs[0].shape[1:])
                return head(tf.map_fn(lambda one: run(shown(one)[None])[0], inputs, fn_output_signature=row))
            return head(run(tf.map_fn(shown, inputs, fn_output_signature=tf.TensorSpec(shown_shape(view), tf.uint8))))

        return tf.function(serve, autograph=False).get_concrete_function(given)

    if spec.takes_images:
        decode = functools.partial(decode_upright, white=spec.white)
        encoded = functools.partial(signature, given=tf.TensorSpec([None], tf.string, "image_bytes"), to_image=decode)
        decoded = functools.partial(
            signature, given=tf.TensorSpec([None, None, None, 3], tf.uint8, "images"), to_image=tf.identity
        )
        wanted = {
            "serving_default": (encoded, classify),
            "images": (decoded, classify),
            "embedding": (encoded, embed),
            "images_embedding": (decoded, embed),
        }
    else:
        vectors = functools.partial(
            signature, given=tf.TensorSpec([None, *spec.input_shape], name="vectors"), to_image=None
        )
        wanted = {"serving_default": (vectors, classify), "embedding": (vectors, embed)}
    if not spec.classes:
        wanted = {name: (make, embed) for name, (make, _) in wanted.items()}
    return {name: make(head) for name, (make, head) in wanted.items() if head is classify or standalone.features}
