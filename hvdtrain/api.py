"""The public Python API. Everything else in the package may change between releases."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hvdtrain import flags
from hvdtrain.cluster.environment import launched_size
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.runs.options import DeviceOptions, TrainOptions
from hvdtrain.runs.planning import PlanOptions, describe_plan
from hvdtrain.serving import calls
from hvdtrain.serving.options import ExportOptions, PredictOptions, ScoringOptions
from hvdtrain.serving.sources import ModelSource
from hvdtrain.signals import deferring_stop_signals, pass_on
from hvdtrain.strategy.loading import load_table, table_from_values
from hvdtrain.strategy.overrides import Overrides
from hvdtrain.strategy.user_code import registering

Location = str | os.PathLike[str]
Strategy = Location | Mapping[str, Any] | Sequence[Mapping[str, Any]]
_TableOptions = TypeVar("_TableOptions", bound=Overrides)
_ModelOptions = TypeVar("_ModelOptions", bound=ModelSource)
_KEYS_FOR_CODE = ("model", "task", "loss", "augment", "metrics")
_SECTIONS = (None, "phases", "every_phase", "eval")  # that may hold those keys; None is the top


def prepare(
    source: Location | None = None,
    dest: Location | None = None,
    *,
    train: Location | None = None,
    validation: Location | None = None,
    strategy: Strategy | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes training shards, and returns what `hvdtrain prepare --json` prints. Keywords are that command's flags."""
    from hvdtrain.datasets.prepare import settings

    if dest is None:
        raise InputError("give dest, the folder to write.")
    if launched_size() > 1:
        raise InputError("hvdtrain.prepare is for one process. For several ranks, use `mpirun hvdtrain prepare`.")
    if strategy is not None:
        if options.get("sizes") is not None:
            raise InputError("give sizes or strategy, not both.")
        with _table_options(Overrides, strategy, {}) as given:
            options["sizes"] = settings.sizes_for(given.table or load_table(given.strategy))
    asked = flags.options_from_keywords(settings.PrepareOptions, options | {"train": train, "validation": validation})
    return settings.prepare_as_asked(None if source is None else flags.path(source), flags.path(dest), asked).document()


def plan(strategy: Strategy, **options: Any) -> dict[str, Any]:
    """What `hvdtrain plan --json` prints. Keywords are that command's flags."""
    with _table_options(PlanOptions, strategy, options) as given:
        return describe_plan(given)


def train(
    strategy: Strategy, callback: Callable[[dict[str, Any]], bool | None] | None = None, **options: Any
) -> dict[str, Any]:
    """Trains or resumes, and returns the summary. Keywords are the flags of `hvdtrain train`.

    `strategy` is a table's name or file, or the table as a dict. `model`, in it or as a keyword, may be a function
    from the number of classes to a Keras model.

    `callback` runs on rank 0 with the record of every step and every evaluation.
    If it returns True, the run saves and stops.
    If it raises, the run saves and stops, and the error is raised here. So is Ctrl-C's KeyboardInterrupt.
    """
    from hvdtrain.training import main

    with deferring_stop_signals(), _table_options(TrainOptions, strategy, options) as given:
        summary, _ = main.train(given, callback)
    pass_on(summary["reason"])  # another rank may have had the signal
    return summary


def tune(data_dir: Location, budget: float | str, out: Location, **options: Any) -> dict[str, Any]:
    """Writes the table `out`, and returns what `hvdtrain tune --json` prints. Keywords are that command's flags.

    `model` may be a function, which `train` must then be given too.
    """
    from hvdtrain.tuning import session
    from hvdtrain.tuning.options import TuneOptions

    with deferring_stop_signals(), _naming_user_code(options) as keywords:
        keywords |= {"data_dir": data_dir, "budget": budget, "out": out}
        return session.tune(flags.options_from_keywords(TuneOptions, keywords))


def finetune(
    source: Location | None = None,
    log_dir: Location | None = None,
    *,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Prepares, tunes, trains and reports, or resumes that. Keywords are the flags of `hvdtrain finetune`.

    Returns the run's summary, with the paths `table` and `report`. `callback` is as in `train`.
    """
    from hvdtrain.tuning import finetuning
    from hvdtrain.tuning.options import FinetuneOptions

    with deferring_stop_signals(), _naming_user_code(options) as keywords:
        given = flags.options_from_keywords(FinetuneOptions, keywords | {"log_dir": log_dir})
        summary, _ = finetuning.finetune(None if source is None else flags.path(source), given, callback)
    pass_on(summary["reason"])
    return summary


def evaluate(run: Location | None = None, **options: Any) -> Any:
    """What `hvdtrain eval --json` prints: a dict of scores, or a list of them for `checkpoint="all"`.

    Keywords are that command's flags. For a run whose model was a function, `model` is that function.
    """
    with _model_options(ScoringOptions, run, options) as given:
        return calls.scores_document(calls.evaluate(given), given)


def predict(run: Location | None = None, images: Location | Iterable[Location] = (), **options: Any) -> list[Any]:
    """What `hvdtrain predict --json` prints: for each file its `predictions` or, if it cannot be read, an `error`.

    `images` are files or folders. Keywords are as for `evaluate`.
    """
    paths = list(images) if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    if not paths or not all(isinstance(it, str | os.PathLike) for it in paths):
        raise InputError("give images: the path of a file or a folder, or a list of those.")
    with _model_options(PredictOptions, run, options) as given:
        return calls.predict(given, [flags.path(it) for it in paths])


def export(
    run: Location | None = None, out_dir: Location | None = None, *, device: str = "auto", **options: Any
) -> Path:
    """Returns the SavedModel's folder or, for `format="onnx"`, the model's file. Keywords are as for `evaluate`.

    The work is done on the CPU. `device` is what this process's other calls use, since TensorFlow settles that once.
    """
    with _model_options(ExportOptions, run, options) as given:
        devices = flags.options_from_keywords(DeviceOptions, {"device": device})
        return calls.export(given, None if out_dir is None else flags.path(out_dir), devices)


@contextmanager
def _model_options(
    kind: type[_ModelOptions], run: Location | None, keywords: dict[str, Any]
) -> Iterator[_ModelOptions]:
    with _naming_user_code(keywords) as named:
        yield replace(flags.options_from_keywords(kind, named), run=None if run is None else flags.path(run))


@contextmanager
def _table_options(kind: type[_TableOptions], strategy: Strategy, keywords: dict[str, Any]) -> Iterator[_TableOptions]:
    with ExitStack() as stack:
        keywords = stack.enter_context(_naming_user_code(keywords))
        if not isinstance(strategy, Mapping | list | tuple):
            yield flags.options_from_keywords(kind, {"strategy": strategy, **keywords})
            return
        values = stack.enter_context(_naming_user_code(strategy))
        yield replace(flags.options_from_keywords(kind, keywords), strategy="table", table=table_from_values(values))


@contextmanager
def _naming_user_code(values: Any) -> Iterator[Any]:
    """Yields keywords or a table in which each function, class or task has been replaced by a name for it."""
    with ExitStack() as stack:

        def named(key: object, value: Any) -> Any:
            if key == "model" and hasattr(value, "trainable_weights") and not isinstance(value, type):
                raise InputError("model is a built model. Give the function that builds it from the number of classes.")
            if key in _KEYS_FOR_CODE and (callable(value) or isinstance(value, Task)):
                return stack.enter_context(registering(value))
            if isinstance(value, Mapping) and key in _SECTIONS:
                return {inner: named(inner, it) for inner, it in value.items()}
            if isinstance(value, list | tuple) and key in (None, "phases", "metrics"):
                return [named(key, it) for it in value]
            return value

        yield named(None, values)
