"""A backward pass in which each bucket's allreduce starts as soon as its gradient is ready.

An XLA program cannot contain a collective, and returns all of its results when it ends. To send a gradient while the
backward pass continues, the pass must therefore be several programs. This module makes them by splitting the traced
graph, which keeps every shape a constant. Differentiating separately compiled pieces would instead pass shapes through
GPU memory, and reading each shape would stall the host."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.compiling import compiled, graph
from hvdtrain.engine.allreduce import GradientAllreduce, Sums
from hvdtrain.engine.batch import MicroBatch
from hvdtrain.engine.learner import Learner

_READS_ONLY_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
# Each program repeats these operations on the arguments if it needs them, which is cheaper than storing their results.
_CHEAP = {"Identity", "StopGradient", "Reshape", "SplitV", "Cast"}

Stages = list[list[tf.Tensor]]


class OverlappedBackward:
    def __init__(
        self, learner: Learner, freeze_backbone: bool, differentiate: Callable[..., Sums], whole: Callable[..., Sums]
    ) -> None:
        """`differentiate` is the untraced forward and backward pass, and `whole` is the same pass as one program."""
        self._learner = learner
        self._differentiate = differentiate
        self._whole = whole
        self._any_sums = learner.sums_spec(freeze_backbone)
        self._is_staged = learner.xla and len(self._any_sums.gradients) > 1  # without XLA, no split is needed
        self._stages = _compiled_in_stages(self._last_bucket_first, "model")
        self._frozen_outputs = compiled(learner.task.frozen_outputs, "frozen_outputs")
        self._alone = graph(lambda batch: self._run(batch, lambda _, own: own)) if self._is_staged else whole
        self._with_allreduce = functools.cache(self._trace_with_allreduce)

    def __call__(self, batch: MicroBatch) -> Sums:
        """Returns a micro-batch's sums, from the same programs but with no allreduce."""
        return self._alone(batch)

    def with_allreduce(self, allreduce: GradientAllreduce, batch: MicroBatch, *earlier: Sums) -> Sums:
        """Returns the sums over all ranks.

        `earlier` holds the sums of this rank's other micro-batches, if it has any."""
        return self._with_allreduce(allreduce, len(earlier))(batch, *earlier)

    def _trace_with_allreduce(self, allreduce: GradientAllreduce, earlier_count: int) -> Callable[..., Sums]:
        def sums(batch: MicroBatch, *earlier: Sums) -> Sums:
            def finish(bucket: int, gradient: tf.Tensor) -> tf.Tensor:
                return allreduce.compress(sum((it.gradients[bucket] for it in earlier), gradient))

            last = self._run(batch, finish)
            return allreduce.of_compressed(last._replace(metrics=sum((it.metrics for it in earlier), last.metrics)))

        signature = [self._learner.micro_batch_spec(), *[self._any_sums] * earlier_count]
        return graph(sums, None if self._learner.xla else signature)

    def _run(self, batch: MicroBatch, finish: Callable[[int, tf.Tensor], tf.Tensor]) -> Sums:
        """Returns the sums, with `finish(bucket, gradient)` in place of each gradient. Call it inside a graph."""
        if not self._is_staged:
            sums = self._whole(batch)
            return Sums([finish(*numbered) for numbered in enumerate(sums.gradients)], sums.metrics)
        stages = self._stages(batch, *self._learner.state.read(), self._frozen_outputs(batch))
        gradients: list[tf.Tensor] = []
        metrics = []
        handed_over: list[tf.Operation] = []
        for bucket in reversed(range(len(self._any_sums.gradients))):
            with tf.control_dependencies(handed_over):
                gradient, *others = next(stages)
            gradient, handed_over = _hand_over(finish(bucket, gradient))
            gradients.insert(0, gradient)
            metrics += others
        return Sums(gradients, *metrics)

    def _last_bucket_first(self, *arguments: Any) -> Stages:
        sums = self._differentiate(*arguments)
        last, *others = reversed(sums.gradients)
        return [[last, sums.metrics], *([gradient] for gradient in others)]


def _hand_over(gradient: tf.Tensor) -> tuple[tf.Tensor, list[tf.Operation]]:
    """Returns the gradient, and a control input that delays an operation until the gradient's allreduce is issued.

    An allreduce waits for all the work that is queued on the GPU when it is issued, so it must be issued before the
    next stage. A plain dependency on the allreduce would wait until it has finished. Instead, this relies on TensorFlow
    running the successors of a synchronous GPU operation breadth first in one thread: one extra operation on the path
    to the next stage puts the allreduce first. Grappler removes neither of the two operations added here."""
    gradient = tf.ensure_shape(gradient, gradient.shape)
    with tf.control_dependencies([gradient]):
        return gradient, [tf.raw_ops.ControlTrigger()]


def _compiled_in_stages(function: Callable[..., Stages], name: str) -> Callable[..., Iterator[list[tf.Tensor]]]:
    """Compiles `function` as a chain of programs.

    `function` takes tensors and returns a list of results for each stage.

    The compiled function is a generator. It runs each stage's program when that stage's results are requested."""
    chains: dict[tuple[tf.TensorShape, ...], _Chain] = {}

    def call(*arguments: Any) -> Iterator[list[tf.Tensor]]:
        tensors = tf.nest.flatten(arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in chains:
            specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), arguments)
            chains[shapes] = _Chain(graph(function).get_concrete_function(*specs), name)
        return chains[shapes](tensors)

    return call


class _Chain:
    """The stages' programs for one set of input shapes. Tensors are identified by their names in the traced graph."""

    def __init__(self, traced: Any, name: str) -> None:
        traced_graph = traced.graph
        self._captured = traced.captured_inputs
        self._inputs = [tensor.name for tensor in traced_graph.inputs]
        results = tf.nest.pack_sequence_as(traced_graph.structured_outputs, traced_graph.outputs)
        self._results = tf.nest.map_structure(lambda tensor: tensor.name, results)

        # A stage computes what its results need and no earlier stage has computed.
        repeatable = _repeatable_operations(traced_graph)
        done = {tensor.op for tensor in traced_graph.inputs}
        stages = []
        for ends in results:
            stages.append(_ancestors(ends, done))
            done |= stages[-1] - repeatable
        takes = [sorted({it.name for op in stage for it in op.inputs if it.op not in stage}) for stage in stages]

        whole = traced_graph.as_graph_def()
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


def _repeatable_operations(traced_graph: tf.Graph) -> set[tf.Operation]:
    """Returns the operations that any stage may repeat.

    They compute either constants, which XLA needs at compile time, or cheap views of the arguments."""
    constants: set[tf.Operation] = set()
    views = {tensor.op for tensor in traced_graph.inputs}
    for op in traced_graph.get_operations():  # each comes after its inputs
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
