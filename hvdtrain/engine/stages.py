"""Compiles a function as a chain of XLA programs, each of which ends in some of its results.

An XLA program holds no collective, and gives all its results at its end. So for a gradient to leave while the backward
pass goes on, that pass has to be several programs. Cutting the traced graph gives those, with every shape a constant.
Differentiating compiled pieces instead would pass shapes through the GPU's memory, and each would stall the host.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.compiling import compiled

_READS_ONLY_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
# What reshapes or casts an argument is done again by each program that needs it, which is cheaper than keeping it.
_CHEAP = {"Identity", "StopGradient", "Reshape", "SplitV", "Cast"}

Stages = list[list[tf.Tensor]]


def compiled_in_stages(function: Callable[..., Stages], name: str) -> Callable[..., Iterator[list[tf.Tensor]]]:
    """`function` takes tensors only, and returns a list of results for each stage.

    The compiled function is a generator, which runs the next stage's program when it is asked for its results."""
    chains: dict[tuple[tf.TensorShape, ...], _Chain] = {}

    def call(*arguments: Any) -> Iterator[list[tf.Tensor]]:
        tensors = tf.nest.flatten(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in chains:
            specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), arguments)
            chains[shapes] = _Chain(tf.function(function, autograph=False).get_concrete_function(*specs), name)
        return chains[shapes](tensors)

    return call


class _Chain:
    """The programs for one set of shapes. Tensors go by their names in the traced graph."""

    def __init__(self, traced: Any, name: str) -> None:
        graph = traced.graph
        self._captured = traced.captured_inputs
        self._inputs = [tensor.name for tensor in graph.inputs]
        results = tf.nest.pack_sequence_as(graph.structured_outputs, graph.outputs)
        self._results = tf.nest.map_structure(lambda tensor: tensor.name, results)

        # A stage computes what its results need and no earlier stage has computed.
        repeatable = _repeatable_operations(graph)
        done = {tensor.op for tensor in graph.inputs}
        stages = []
        for ends in results:
            stages.append(_ancestors(ends, done))
            done |= stages[-1] - repeatable
        takes = [sorted({it.name for op in stage for it in op.inputs if it.op not in stage}) for stage in stages]

        whole = graph.as_graph_def()
        self._programs = []
        for number, stage in enumerate(stages):
            needed = {name for names in takes[number + 1 :] for name in names}
            handed_on = sorted(it.name for op in stage for it in op.outputs if it.name in needed)
            gives = self._results[number] + handed_on
            piece = _subgraph(whole, {op.name for op in stage}, takes[number], gives)
            self._programs.append((compiled(piece, f"{name}_stage_{number}"), takes[number], gives))

    def __call__(self, arguments: Sequence[tf.Tensor]) -> Iterator[list[tf.Tensor]]:
        tensors = dict(zip(self._inputs, [*arguments, *self._captured], strict=True))
        for (program, takes, gives), results in zip(self._programs, self._results, strict=True):
            tensors.update(zip(gives, program(*(tensors[name] for name in takes)), strict=True))
            yield [tensors[name] for name in results]


def _repeatable_operations(graph: tf.Graph) -> set[tf.Operation]:
    """Returns the operations that compute constants, which XLA must see to compile, or views of the arguments."""
    constants: set[tf.Operation] = set()
    views = {tensor.op for tensor in graph.inputs}
    for op in graph.get_operations():  # each comes after its inputs
        sources = {tensor.op for tensor in op.inputs} - constants
        if op in views or op._is_stateful:
            continue
        if not sources or op.type in _READS_ONLY_SHAPES:
            constants.add(op)
        elif op.type in _CHEAP and sources <= views:
            views.add(op)
    return constants | views


def _ancestors(tensors: Iterable[tf.Tensor], stop_at: set[tf.Operation]) -> set[tf.Operation]:
    found = set()
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op not in found and op not in stop_at:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return found


def _subgraph(whole: Any, operations: set[str], takes: list[str], gives: list[str]) -> Callable[..., list[tf.Tensor]]:
    """Returns the named operations of a GraphDef, as a function from the tensors `takes` to the tensors `gives`."""
    placeholders = {name: f"stage_input_{number}" for number, name in enumerate(takes)}

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        piece = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
        given = dict(zip(placeholders.values(), tensors, strict=True))
        for name, tensor in given.items():
            piece.node.add(name=name, op="Placeholder").attr["dtype"].type = tensor.dtype.as_datatype_enum
        for original in whole.node:
            if original.name in operations:
                node = piece.node.add(name=original.name, op=original.op, attr=original.attr)
                inputs = (name if ":" in name else f"{name}:0" for name in original.input if not name.startswith("^"))
                node.input.extend(placeholders.get(name, name) for name in inputs)
        return tf.import_graph_def(piece, given, gives, name="stage")

    return run
