"""Loads the model that a command works on: a run's checkpoint, or pretrained weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.datasets.imagenet import imagenet_synsets
from hvdtrain.errors import InputError
from hvdtrain.flags import bare_switch, flag_group
from hvdtrain.models.spec import ModelSpec
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.checkpoint_store import open_checkpoints
from hvdtrain.strategy.model_names import canonical_name, is_keras_source
from hvdtrain.strategy.user_code import require_named_by_user

if TYPE_CHECKING:
    from hvdtrain.models.pretrained import Pretrained

_flag = flag_group(None)


@dataclass(frozen=True)
class ModelSource:
    """The options that choose a model. Each field is the flag of the same name."""

    run: Path | None = None
    checkpoint: str | None = _flag(None, str, "WHICH", "latest, best or a step (default: latest; with plateau, best)")
    pretrained: str | None = _flag(None, str, "SOURCE", "pretrained weights, in place of a run")
    model: str | None = _flag(
        None,
        str,
        "NAME",
        "the keras.applications model that Keras weights are for, or the module:function that a run trained",
    )
    raw_weights: bool = _flag(False, bare_switch, None, "for a run with `ema`, use the raw weights, not their average")

    def load_each(self) -> Iterator[tuple["Pretrained", RunState | None]]:
        from hvdtrain.models.pretrained import from_checkpoint, load_pretrained  # this imports TensorFlow

        if (self.run is None) == (self.pretrained is None):
            raise InputError("give either a run folder or --pretrained.")
        if self.run is not None:
            for checkpoint in open_checkpoints(self.run, self.checkpoint):
                trained = self._with_users_function(from_checkpoint(checkpoint, str(self.run)))
                yield (
                    replace(trained, tensors=checkpoint.group("model")) if self.raw_weights else trained,
                    checkpoint.state,
                )
        elif self.pretrained is not None:
            if is_keras_source(self.pretrained) and ":" in (self.model or ""):
                raise InputError(
                    f"pretrained {self.pretrained}: Keras weights do not say how {self.model} wants its images "
                    "normalised. Fine-tune them with a table that gives mean and std, and name that run."
                )
            target = ModelSpec(canonical_name(self.model), imagenet_synsets()) if self.model else None
            yield self._with_users_function(load_pretrained(self.pretrained, target)), None

    def _with_users_function(self, trained: "Pretrained") -> "Pretrained":
        """Checks the user's model function, and uses the one that --model names, if any.

        The function may have moved since the run, for example from a notebook into a module."""
        from hvdtrain.models.fingerprint import check_model_unchanged

        spec = replace(trained.spec, name=self.model) if self.model and ":" in self.model else trained.spec
        require_named_by_user(spec.name, trained.source, self.model)
        check_model_unchanged(spec, trained.fingerprint, trained.source)
        return replace(trained, spec=spec)

    def load(self) -> "Pretrained":
        if self.checkpoint == "all":
            raise InputError("--checkpoint all is for `eval` only. Give latest, best or a step.")
        return next(self.load_each())[0]
