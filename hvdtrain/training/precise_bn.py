"""Measures batch norm's statistics for the weights that are evaluated and saved.

Moving averages describe the weights of earlier steps. In a short or fast run, they can make a model that has learned
score at chance level. They also need not match the weight average (EMA). So the statistics are measured afresh, which
is "precise BN" (Wu and Johnson, "Rethinking 'Batch' in BatchNorm").

The measurement reruns the training step's compiled program on the latest batches, so it needs no extra compilation and
reads no images."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np
import tensorflow as tf

from hvdtrain.engine.batch import Batch
from hvdtrain.engine.buckets import Layout
from hvdtrain.engine.learner import MOVING, Weights
from hvdtrain.strategy.plan import PlannedPhase, PlannedStep
from hvdtrain.training.replica import Replica


def batches_kept(replica: Replica, phase: PlannedPhase) -> int:
    """Returns how many of the phase's batches stay on the device for measuring."""
    network = replica.learner.network
    trained = network.segments[network.first_trained(phase.settings.freeze_backbone) :]
    is_needed = any(name in _momenta(replica) for segment in trained for name in segment.statistics.shapes)
    return phase.batches_to_measure if is_needed else 0


def _momenta(replica: Replica) -> dict[str, float]:
    return replica.learner.network.batch_norm_momenta if replica.job.table.bn_statistics == "measured" else {}


class PreciseBN:
    """Keeps the latest batches, and measures batch norm's statistics on them when the weights are needed.

    The statistics depend only on the weights and the step, and measuring changes no training state. So a run's results
    do not depend on when it was evaluated, saved or resumed."""

    def __init__(self, replica: Replica, resumed: Mapping[str, np.ndarray] | None = None) -> None:
        """`resumed` holds the tensors of the checkpoint that the run resumed from, with their measured statistics."""
        self._replica = replica
        self._state = replica.learner.state
        self._segments = replica.learner.network.segments
        self._momenta = _momenta(replica)
        self._layout = Layout({name: shape for it in self._segments for name, shape in it.statistics.shapes.items()})
        groups = {"model": self._state.model, "ema": self._state.ema}
        self._weights = {group: weights for group, weights in groups.items() if weights}
        self._measured: dict[str, dict[str, np.ndarray]] = {}
        for group, weights in self._weights.items() if self._momenta else ():
            moving = self._named(weights.statistics)
            self._measured[group] = {
                name: resumed.get(f"{group}/{name}", resumed[f"model/{name}"]) if resumed else moving[name]
                for name in self._momenta
            }
        self._latest_batches: deque[Batch] = deque()
        self._unmeasured: PlannedStep | None = None  # the latest step, until its weights have been measured

    def before_step(self, at: PlannedStep, batch: Batch) -> None:
        """Keeps the batch for measuring.

        If the backbone is frozen at this step, it gets its measured statistics, because training uses them from now
        on."""
        if not self._momenta:
            return
        begins_phase = at.step == at.phase.start_step
        if begins_phase and at.step and at.phase.settings.freeze_backbone:
            for group in self._weights:
                self._state.set_statistics(group, self.weights(group).statistics)
        if begins_phase or self._latest_batches.maxlen is None:  # maxlen is None at the first step after resuming
            self._latest_batches = deque(maxlen=batches_kept(self._replica, at.phase))
        self._latest_batches.append(batch)
        self._unmeasured = at

    def forget_measurements(self, step: int) -> None:
        """Makes the statistics be measured afresh when they are next needed, for a run that has reached `step`."""
        if self._momenta and step:
            self._unmeasured = self._replica.job.plan.at(step - 1)

    def weights(self, group: str | None = None) -> Weights:
        """Returns the weights of `model` or `ema` with their measured statistics. All ranks must call it.

        The default is the weight average, if there is one."""
        group = group or ("ema" if self._state.ema else "model")
        weights = self._weights[group]
        if not self._momenta:
            return weights
        self._measure_if_stale()
        named = self._named(weights.statistics) | self._measured[group]
        return Weights(weights.trainable, self._flats(named))

    def checkpoint_tensors(self) -> dict[str, np.ndarray]:
        """Returns the tensors for a checkpoint. All ranks must call it.

        `model/` and `ema/` hold the measured statistics. The moving averages are stored separately, for resuming."""
        self._measure_if_stale()
        tensors = self._state.copy_to_host()
        measured = {f"{group}/{name}": it for group, own in self._measured.items() for name, it in own.items()}
        return tensors | measured | {MOVING + key: tensors[key] for key in measured}

    def _measure_if_stale(self) -> None:
        if (at := self._unmeasured) is None:
            return
        steps = range(max(at.phase.start_step, at.step + 1 - batches_kept(self._replica, at.phase)), at.step + 1)
        if missing := steps[: len(steps) - len(self._latest_batches)]:  # these steps ran before the run was resumed
            with closing(self._replica.batches(missing)) as batches:
                self._latest_batches.extendleft(reversed([next(batches) for _ in missing]))
        for group, weights in self._weights.items():
            with self._state.swapped_in(weights):
                self._measured[group] = self._measure(at.phase)
        self._unmeasured = None

    def _measure(self, phase: PlannedPhase) -> dict[str, np.ndarray]:
        """Returns the mean of the kept batches' statistics.

        A step reports (1 - momentum) x (the batch's statistics - the stored statistics). With the mean so far as the
        stored statistics, that gives the next term of a running mean. A frozen layer reports zero."""
        replica = self._replica
        layout = self._layout
        mean = layout.pack(self._named(self._state.model.statistics))
        gain_of = {name: 1 / (1 - momentum) for name, momentum in self._momenta.items()}
        gains = np.repeat([gain_of.get(name, 0) for name in layout.shapes], layout.sizes)
        count = 0
        for batch in self._latest_batches:
            sums = replica.step.local_sums(batch, replica.share(phase))
            movement = replica.cluster.allreduce_array(sums.metrics.numpy()[-layout.size :]) / replica.learner.slices
            if np.isfinite(movement).all():  # skip a batch that overflows, as training does
                count += 1
                mean = (mean + gains * movement / count).astype(np.float32)
                self._state.set_statistics("model", self._flats(layout.unpack(mean)))
            replica.cluster.pulse.tick()
        named = layout.unpack(mean)
        return {name: named[name].clip(0) if name.endswith("variance") else named[name] for name in self._momenta}

    def _named(self, flats: Sequence[tf.Variable]) -> dict[str, np.ndarray]:
        return self._layout.unpack(np.concatenate([flat.numpy() for flat in flats]))

    def _flats(self, named: Mapping[str, np.ndarray]) -> list[tf.Tensor]:
        return [tf.identity(segment.statistics.pack(named)) for segment in self._segments]
