"""Exports an ONNX model, with a description of the preprocessing that it expects."""

import logging
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from hvdtrain.atomic import write_atomically
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.serving.preprocessing import PREPROCESSING_FILE, preprocessing_text, shown_shape, shown_sizes
from hvdtrain.serving.staging import staging_folder
from hvdtrain.stores.path import StorePath
from hvdtrain.tasks.classification import class_logits, probabilities_of

MODEL = "model.onnx"
_OPSET = 17
_OUTPUT = "probabilities"
_NOTHING_WRITTEN = "Nothing was exported; --format savedmodel does not need the conversion."


def export_onnx(trained: Pretrained, out_dir: Path) -> Path:
    """Writes model.onnx and preprocessing.json to `out_dir`, replacing any old ones, and returns the model's path."""
    if (size := sum(tensor.nbytes for tensor in trained.tensors.values())) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(f"{trained.source}: has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2 GB.")
    # Keep a reference to the model until the end, because a traced function holds only weak references to its weights.
    given = _input_of(trained)
    model = Standalone(trained)
    classify = _traced(model, given, trained.spec.multi_label)
    checks = [(samples, classify(tf.constant(samples)).numpy()) for samples in _samples(trained)]
    if not all(np.isfinite(expected).all() for _, expected in checks):
        raise InputError(f"{trained.source}: the model's outputs are NaN. Choose an earlier --checkpoint.")
    content = _converted(classify, given, trained.spec.name)
    _check_agreement(content, given.name, checks, trained.spec.name)
    described = {"name": given.name, "dtype": given.dtype.name, "shape": given.shape.as_list()}
    try:
        _replace_files(out_dir, content, preprocessing_text(trained, {"input": described, "output": _OUTPUT}))
    except OSError as error:
        raise InputError(f"{out_dir}: cannot be written: {error.strerror}. Choose another folder.") from error
    return out_dir / MODEL


def _replace_files(out_dir: Path, model: bytes, preprocessing: str) -> None:
    """Writes the model and its preprocessing file.

    The old preprocessing file is deleted first, so that an interrupted export never leaves a model beside another
    model's class names."""
    if isinstance(out_dir, StorePath):
        (out_dir / PREPROCESSING_FILE).unlink(missing_ok=True)
        write_atomically(out_dir / MODEL, model)
        write_atomically(out_dir / PREPROCESSING_FILE, preprocessing)
        return
    with staging_folder(out_dir) as staged:
        write_atomically(staged / MODEL, model)
        write_atomically(staged / PREPROCESSING_FILE, preprocessing)
        (out_dir / PREPROCESSING_FILE).unlink(missing_ok=True)
        for name in (MODEL, PREPROCESSING_FILE):
            (staged / name).replace(out_dir / name)


def _input_of(trained: Pretrained) -> tf.TensorSpec:
    if trained.spec.takes_images:
        return tf.TensorSpec([None, *shown_shape(trained.view)], tf.uint8, "images")
    return tf.TensorSpec([None, *trained.spec.input_shape], tf.float32, "vectors")


def _traced(model: Standalone, given: tf.TensorSpec, multi_label: bool) -> Any:
    def classify(inputs: tf.Tensor) -> tf.Tensor:
        logits = class_logits(model.classifier(tf.cast(inputs, tf.float32), training=False))
        return probabilities_of(logits, multi_label)

    # Keras wraps a grouped convolution in a compiled function, which tf2onnx cannot convert. Running functions eagerly
    # makes TensorFlow trace it inline.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        return tf.function(classify, autograph=False).get_concrete_function(given)
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _samples(trained: Pretrained) -> list[np.ndarray]:
    """Returns a random batch of two samples for each input shape that the model is given."""
    random = np.random.default_rng(0)
    if not trained.spec.takes_images:
        return [random.random((2, *cast(tuple[int, ...], trained.spec.input_shape)), np.float32)]
    return [random.integers(0, 256, (2, *size, 3), np.uint8) for size in shown_sizes(trained.view)]


def _converted(classify: Any, given: tf.TensorSpec, name: str) -> bytes:
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # unconvertible operations are reported below, once
    source = classify.inputs[0].name
    result = classify.outputs[0].name
    # Freeze and convert in two calls. tf2onnx's combined call mistakes a tensor that a layer has stored, such as a
    # mean, for another input.
    frozen = tf2onnx.tf_loader.from_function(classify, [source], [result])
    names = {source: given.name, result: _OUTPUT}
    model, _ = tf2onnx.convert.from_graph_def(frozen, name, [source], [result], _OPSET, tensors_to_rename=names)
    if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}:
        raise InputError(f"model {name} uses {', '.join(sorted(unknown))}, which ONNX lacks. {_NOTHING_WRITTEN}")
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def _check_agreement(content: bytes, input_name: str, checks: list[tuple[np.ndarray, np.ndarray]], name: str) -> None:
    """Runs the ONNX model, and raises an error unless its outputs match TensorFlow's.

    The converter continues after its own errors, so this is the only way to know that the conversion is right."""
    onnxruntime.disable_telemetry_events()  # in case it was imported before `calls.export` set the variable
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        results = [(session.run([_OUTPUT], {input_name: samples})[0], expected) for samples, expected in checks]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise HvdtrainError(f"model {name}: ONNX Runtime cannot run it: {error}. {_NOTHING_WRITTEN}") from error
    if not all(it.shape == expected.shape and np.allclose(it, expected, 0.01, 1e-6) for it, expected in results):
        raise HvdtrainError(f"model {name}: ONNX Runtime and TensorFlow give different results. {_NOTHING_WRITTEN}")


@tf_op("Erfc")
class _Erfc:
    """Converts Erfc to 1 - Erf. TensorFlow's exact GELU uses Erfc, and tf2onnx has no rule for it."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
