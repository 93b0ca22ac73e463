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

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.models.keras_files import Standalone
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.serving.preprocessing import PREPROCESSING_FILE, preprocessing_text, shown_shape, shown_sizes
from hvdtrain.serving.staging import replace_files
from hvdtrain.tasks.classification import class_logits, probabilities_of

MODEL = "model.onnx"
_OPSET = 17
_OUTPUTS = ("probabilities", "logits", "embedding")
_NOTHING_WRITTEN = "Nothing was exported; --format savedmodel does not need the conversion."


def export_onnx(trained: Pretrained, out_dir: Path) -> Path:
    """Writes model.onnx and preprocessing.json to `out_dir`, replacing any old ones, and returns the model's path."""
    if (size := sum(tensor.nbytes for tensor in trained.tensors.values())) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(f"{trained.source}: has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2 GB.")
    # Keep a reference to the model until the end, because a traced function holds only weak references to its weights.
    given = _input_of(trained)
    model = Standalone(trained)
    traced = _traced(model, given, trained.spec.multi_label)
    checks = [(samples, traced(tf.constant(samples))) for samples in _samples(trained)]
    if not all(np.isfinite(it).all() for _, expected in checks for it in expected.values()):
        raise InputError(f"{trained.source}: the model's outputs are NaN. Choose an earlier --checkpoint.")
    outputs = [name for name in _OUTPUTS if name in traced.structured_outputs]
    content = _converted(traced, given, outputs, trained.spec.name)
    _check_agreement(content, given.name, checks, trained.spec.name)
    described = {"name": given.name, "dtype": given.dtype.name, "shape": given.shape.as_list()}
    preprocessing = preprocessing_text(trained, {"input": described, "output": outputs[0], "outputs": outputs})
    replace_files(out_dir, {MODEL: content, PREPROCESSING_FILE: preprocessing})
    return out_dir / MODEL


def _input_of(trained: Pretrained) -> tf.TensorSpec:
    if trained.spec.takes_images:
        return tf.TensorSpec([None, *shown_shape(trained.view)], tf.uint8, "images")
    return tf.TensorSpec([None, *trained.spec.input_shape], tf.float32, "vectors")


def _traced(model: Standalone, given: tf.TensorSpec, multi_label: bool) -> Any:
    def run(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.cast(inputs, tf.float32)
        outputs = {}
        if model.features:  # the converter merges the layers that this shares with the classifier
            outputs["embedding"] = model.features(pixels, training=False)
        if model.classifier:
            logits = class_logits(model.classifier(pixels, training=False))
            outputs |= {"logits": logits, "probabilities": probabilities_of(logits, multi_label)}
        return outputs

    # Keras wraps a grouped convolution in a compiled function, which tf2onnx cannot convert. Running functions eagerly
    # makes TensorFlow trace it inline.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        return tf.function(run, autograph=False).get_concrete_function(given)
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _samples(trained: Pretrained) -> list[np.ndarray]:
    """Returns a random batch of two samples for each input shape that the model is given."""
    random = np.random.default_rng(0)
    if not trained.spec.takes_images:
        return [random.random((2, *cast(tuple[int, ...], trained.spec.input_shape)), np.float32)]
    return [random.integers(0, 256, (2, *size, 3), np.uint8) for size in shown_sizes(trained.view)]


def _converted(traced: Any, given: tf.TensorSpec, outputs: list[str], name: str) -> bytes:
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # unconvertible operations are reported below, once
    source = traced.inputs[0].name
    tensors = dict(zip(sorted(outputs), traced.outputs, strict=True))
    results = {tensors[output].name: output for output in outputs}
    # Freeze and convert in two calls. tf2onnx's combined call mistakes a tensor that a layer has stored, such as a
    # mean, for another input.
    frozen = tf2onnx.tf_loader.from_function(traced, [source], list(results))
    names = {source: given.name, **results}
    model, _ = tf2onnx.convert.from_graph_def(frozen, name, [source], list(results), _OPSET, tensors_to_rename=names)
    if unknown := {node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}:
        raise InputError(f"model {name} uses {', '.join(sorted(unknown))}, which ONNX lacks. {_NOTHING_WRITTEN}")
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def _check_agreement(content: bytes, input_name: str, checks: list[tuple[np.ndarray, Any]], name: str) -> None:
    """Runs the ONNX model, and raises an error unless its outputs match TensorFlow's.

    The converter continues after its own errors, so this is the only way to know that the conversion is right."""
    onnxruntime.disable_telemetry_events()  # in case it was imported before `calls.export` set the variable
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        results = [
            (output, found, expected[output].numpy())
            for samples, expected in checks
            for output, found in zip(expected, session.run(list(expected), {input_name: samples}), strict=True)
        ]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise HvdtrainError(f"model {name}: ONNX Runtime cannot run it: {error}. {_NOTHING_WRITTEN}") from error
    if not all(_agree(*result) for result in results):
        raise HvdtrainError(f"model {name}: ONNX Runtime and TensorFlow give different results. {_NOTHING_WRITTEN}")


def _agree(output: str, found: np.ndarray, expected: np.ndarray) -> bool:
    """Logits and features pass through zero, so their margin follows their scale."""
    margin = 1e-6 if output == "probabilities" else 1e-3 * np.abs(expected).max()
    return found.shape == expected.shape and np.allclose(found, expected, 0.01, margin)


@tf_op("Erfc")
class _Erfc:
    """Converts Erfc to 1 - Erf. TensorFlow's exact GELU uses Erfc, and tf2onnx has no rule for it."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
