"""XLA programs under names that are the same in every process, so that the cache on disk finds them again."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function

_PREFIX = "hvdtrain_"


def compiled(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`function` takes tensors only. It gets a program for each set of shapes, named after them."""
    programs: dict[tuple[tf.TensorShape, ...], Any] = {}

    def call(*arguments: Any) -> Any:
        shapes = tuple(tensor.shape for tensor in tf.nest.flatten(arguments))
        if shapes not in programs:
            programs[shapes] = _program(function, f"{_PREFIX}{name}_{zlib.crc32(repr(shapes).encode()):08x}")
        return programs[shapes](*arguments)

    return call


def _program(function: Callable[..., Any], name: str) -> Any:
    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = name
    return tf.function(named, jit_compile=True, autograph=False)


def _number_ours_by_name() -> None:
    """TensorFlow ends a function's name with a count of all tensors made so far, and the name is part of the cache's
    key. A resumed run has made other tensors than its first start, so it would find nothing."""
    original = concrete_function._inference_name
    counts: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def name_for(base: str) -> str:
        return f"__inference_{base}_{next(counts[base])}" if _PREFIX in base else original(base)

    concrete_function._inference_name = name_for


_number_ours_by_name()
