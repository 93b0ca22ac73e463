"""Turns Python functions into TensorFlow graphs and XLA programs."""

import functools
import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function

from hvdtrain.cluster.xla_flags import without_autotuning

_PREFIX = "hvdtrain_"


def graph(function: Callable[..., Any], signature: list[Any] | None = None) -> Any:
    """Returns a `tf.function` without AutoGraph, which is slow and which our own code does not need."""
    return tf.function(function, signature, autograph=False)


def compiled(function: Callable[..., Any], name: str, autotune: bool = True) -> Callable[..., Any]:
    """Compiles a function of tensors with XLA, once for each set of shapes.

    Each program has the same name in every process, so that it can be found in the on-disk cache. If `autotune` is
    False, the compiled program is also identical in every process.
    """
    if "--tf_xla_persistent_cache_directory" in os.environ.get("TF_XLA_FLAGS", ""):
        _make_names_repeatable()
    programs: dict[tuple[tf.TensorShape, ...], Any] = {}

    def call(*arguments: Any) -> Any:
        shapes = tuple(tensor.shape for tensor in tf.nest.flatten(arguments))
        if shapes in programs:
            return programs[shapes](*arguments)
        program = _program(function, f"{_PREFIX}{name}_{zlib.crc32(repr(shapes).encode()):08x}")
        with nullcontext() if autotune else without_autotuning():
            result = program(*arguments)
        programs[shapes] = program
        return result

    return call


def _program(function: Callable[..., Any], name: str) -> Any:
    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = name
    return tf.function(named, jit_compile=True, autograph=False)


@functools.cache
def _make_names_repeatable() -> None:
    """Patches TensorFlow to number our functions with a separate counter for each name.

    TensorFlow normally ends a function's name with the count of all tensors created so far, and that name is part of
    the compile cache's key. A resumed run creates different tensors than its first start did, so every lookup would
    miss.
    """
    original = concrete_function._inference_name
    counts: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def name_for(base: str) -> str:
        return f"__inference_{base}_{next(counts[base])}" if _PREFIX in base else original(base)

    concrete_function._inference_name = name_for
