"""Runs attention with cuDNN's fused kernel, which never stores the matrix of attention scores.

XLA can call that kernel, but TensorFlow has no operation for it. So this module writes the call in StableHLO and passes
it to XLA."""

import functools
import json
import socket
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from hvdtrain.compiling import compiled
from hvdtrain.models.vit import attention_cores
from hvdtrain.terminal import warn

_TRIAL_TOKENS = 197  # the token count at 224 px; an odd count is also the harder case
_TOLERANCE = 0.03  # bf16 has 8 bits of precision, so a correct kernel is within about 0.005
_WIDEST_HEAD = 128
_TYPES = {tf.float16: "f16", tf.bfloat16: "bf16", tf.float32: "f32"}
_CALL_MODULE_VERSION = 9
# For each matrix product: the contracted axes of both operands, then the batch axes of the left operand. The right
# operand's batch axes are always (0, 2), because queries, keys, values and outputs are (batch, tokens, heads, width).
_FORWARD_PRODUCTS = {"bmm1": (3, 3, (0, 2)), "bmm2": (3, 1, (0, 1))}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (2, 1, (0, 1)),
    "bmm1_grad_gemm2": (3, 1, (0, 1)),
    "bmm2_grad_gemm1": (2, 1, (0, 1)),
    "bmm2_grad_gemm2": (3, 3, (0, 2)),
}


def install_fused_attention(model: keras.Model) -> None:
    """Replaces each attention layer that the kernel supports, if the kernel passes a test. Only for use under XLA."""
    for core in attention_cores(model):
        heads, width = core.outputs[0].shape[-2:]
        if core.compute_dtype == "float32" or width % 8 or width > _WIDEST_HEAD:
            continue
        if _passes_trial(core.compute_dtype, heads, width):
            core.call = lambda inputs, **_: fused_attention(*inputs)


@functools.cache
def _passes_trial(dtype: str, heads: int, width: int) -> bool:
    """Returns whether the kernel's outputs and gradients match plain attention. Warns if they differ or it fails."""
    numbers = np.random.default_rng(0).standard_normal((4, 2, _TRIAL_TOKENS, heads, width), np.float32)
    try:
        errors, sizes = compiled(functools.partial(_errors_of_kernel, dtype), "attention_trial")(tf.constant(numbers))
        if np.all(errors.numpy() <= _TOLERANCE * sizes.numpy()):
            return True
        problem = "its results differ from the plain form's"
    except tf.errors.OpError as error:
        problem = error.message.splitlines()[0]
    warn(f"{socket.gethostname()}: attention runs in its plain, slower form, since cuDNN's kernel failed: {problem}")
    return False


def _errors_of_kernel(dtype: str, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns, for the output and each gradient, the norm of the kernel's error and the norm of the right result."""

    def results(attention: Callable[..., tf.Tensor], tensors: tf.Tensor) -> tf.Tensor:
        *inputs, upstream = tf.unstack(tensors)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = attention(*inputs)
        return tf.reshape(tf.cast([outputs, *tape.gradient(outputs, inputs, upstream)], tf.float32), [4, -1])

    rounded = tf.cast(numbers, dtype)
    right = results(_plain_attention, tf.cast(rounded, tf.float32))
    return tf.norm(results(fused_attention, rounded) - right, axis=1), tf.norm(right, axis=1)


def _plain_attention(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    scores = tf.einsum("bqhw,bkhw->bhqk", queries, keys) * queries.shape[-1] ** -0.5
    return tf.einsum("bhqk,bkhw->bqhw", tf.nn.softmax(scores), values)


@tf.custom_gradient
def fused_attention(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
    """Computes attention with cuDNN's kernel.

    The inputs and the result have the shape (batch, tokens, heads, width)."""
    batch, tokens, heads, _ = queries.shape
    like_queries = tf.TensorSpec(queries.shape, queries.dtype)
    log_sums = tf.TensorSpec([batch, heads, tokens])
    inputs = [queries, keys, values]
    outputs, statistics = _call("__cudnn$fmhaSoftmax", _FORWARD_PRODUCTS, inputs, [like_queries, log_sums])

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        operands = [*inputs, statistics, upstream, outputs]
        return _call("__cudnn$fmhaSoftmaxBackward", _BACKWARD_PRODUCTS, operands, [like_queries] * 3)

    return outputs, gradient


def _call(
    target: str, products: dict[str, Any], operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    text = _module(target, _settings(operands[0], products), operands, results)
    return xla.call_module(
        operands,
        version=_CALL_MODULE_VERSION,
        module=stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version()),
        Tout=[it.dtype for it in results],
        Sout=[it.shape for it in results],
        platforms=["CUDA"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )


def _module(target: str, settings: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]) -> str:
    """Returns the StableHLO module that calls the kernel.

    XLA requires the kernel's 4-D results to have heads before tokens. Their memory layout has tokens before heads, so
    that transposing them back copies nothing. The last result is a workspace, whose size XLA chooses."""

    def type_of(tensor: Any, turned: bool = False) -> str:
        shape = [tensor.shape[axis] for axis in (0, 2, 1, 3)] if turned else tensor.shape
        return f"tensor<{'x'.join(map(str, shape))}x{_TYPES[tensor.dtype]}>"

    def layouts(orders: list[list[int]]) -> str:
        return ", ".join(f"dense<{order}> : tensor<{len(order)}xindex>" for order in orders)

    given = [type_of(it) for it in operands]
    returned = [type_of(it) for it in results]
    is_turned = [it.shape.rank == 4 for it in results]
    raw = [*map(type_of, results, is_turned), "tensor<0xui8>"]
    turns = "\n".join(
        f"%out{n} = stablehlo.transpose %raw#{n}, dims = {[0, 2, 1, 3] if turned else [0, 1, 2]}"
        f" : ({raw[n]}) -> {returned[n]}"
        for n, turned in enumerate(is_turned)
    )
    return f"""
        func.func public @main({", ".join(f"%in{n}: {it}" for n, it in enumerate(given))}) -> ({", ".join(returned)}) {{
            %raw:{len(raw)} = stablehlo.custom_call @"{target}"({", ".join(f"%in{n}" for n in range(len(given)))}) {{
                api_version = 2 : i32,
                backend_config = {json.dumps(settings)},
                operand_layouts = [{layouts([list(reversed(range(it.shape.rank))) for it in operands])}],
                result_layouts = [{layouts([*([3, 1, 2, 0] if it else [2, 1, 0] for it in is_turned), [0]])}]
            }} : ({", ".join(given)}) -> ({", ".join(raw)})
            {turns}
            return {", ".join(f"%out{n}" for n in range(len(returned)))} : {", ".join(returned)}
        }}"""


def _settings(queries: tf.Tensor, products: dict[str, Any]) -> str:
    """Returns XLA's `CudnnfMHABackendConfig` for the call, as JSON."""
    batch, tokens, heads, width = queries.shape
    scores = {
        "element_type": _TYPES[queries.dtype].upper(),
        "dimensions": [batch, heads, tokens, tokens],
        "is_dynamic_dimension": [False] * 4,
        "layout": {"minor_to_major": [3, 2, 1, 0]},
    }
    axes = {
        f"{name}_dot_dimension_numbers": {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": left_batch,
            "rhs_batch_dimensions": [0, 2],
        }
        for name, (left, right, left_batch) in products.items()
    }
    fixed = {"is_flash_attention": True, "mask_type": "NO_MASK", "max_seg_per_batch": 1}
    kernel = {"fmha_scale": width**-0.5, "intermediate_tensor_shape": scores, **fixed, **axes}
    return json.dumps({"cudnn_fmha_backend_config": kernel})
