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
from hvdtrain.serving.options import AuditOptions, EmbedOptions, ExportOptions, PredictOptions, ScoringOptions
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
# The table sections that may hold those keys; None is the top level.
_SECTIONS = (None, "phases", "every_phase", "eval")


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
    """Returns what `hvdtrain plan --json` prints. Keywords are that command's flags."""
    with _table_options(PlanOptions, strategy, options) as given:
        return describe_plan(given)


def train(
    strategy: Strategy, callback: Callable[[dict[str, Any]], bool | None] | None = None, **options: Any
) -> dict[str, Any]:
    """Trains or resumes a run, and returns its summary. Keywords are the flags of `hvdtrain train`.

    `strategy` is a table's name, its file, or the table itself as a dict. `model`, whether given in the table or as a
    keyword, may be a function that takes the number of classes and returns a Keras model.

    `callback` is called on rank 0 with the record of every step and every evaluation. If the callback returns True, the
    run saves and stops. If it raises, the run saves and stops, and this function then raises the same error. Ctrl-C
    likewise saves and stops the run, and then raises KeyboardInterrupt.
    """
    from hvdtrain.training import main

    with deferring_stop_signals(), _table_options(TrainOptions, strategy, options) as given:
        summary, _ = main.train(given, callback)
    pass_on(summary["reason"])  # the signal may have been sent to another rank
    return summary


def tune(data_dir: Location, budget: float | str, out: Location, **options: Any) -> dict[str, Any]:
    """Writes a table to `out`, and returns what `hvdtrain tune --json` prints. Keywords are that command's flags.

    `model` may be a function. In that case, pass the same function to `train`.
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
    """Prepares the data, tunes a table, trains and writes a report, or resumes where an earlier call stopped.

    Returns the run's summary, with added paths under `table` and `report`. Keywords are the flags of
    `hvdtrain finetune`. `callback` works as in `train`.
    """
    from hvdtrain.tuning import finetuning
    from hvdtrain.tuning.options import FinetuneOptions

    with deferring_stop_signals(), _naming_user_code(options) as keywords:
        given = flags.options_from_keywords(FinetuneOptions, keywords | {"log_dir": log_dir})
        summary, _ = finetuning.finetune(None if source is None else flags.path(source), given, callback)
    pass_on(summary["reason"])
    return summary


def evaluate(run: Location | None = None, **options: Any) -> Any:
    """Returns what `hvdtrain eval --json` prints: a dict of scores, or a list of dicts for `checkpoint="all"`.

    Keywords are that command's flags. If the run's model was given as a function, pass that function as `model`.
    """
    with _model_options(ScoringOptions, run, options) as given:
        return calls.scores_document(calls.evaluate(given), given)


def predict(run: Location | None = None, images: Location | Iterable[Location] = (), **options: Any) -> list[Any]:
    """Returns what `hvdtrain predict --json` prints: each file's `predictions`, or an `error` if it is unreadable.

    `images` are files or folders. Keywords work as in `evaluate`.
    """
    with _model_options(PredictOptions, run, options) as given:
        return calls.predict(given, _image_paths(images))


def embed(run: Location | None = None, images: Location | Iterable[Location] = (), **options: Any) -> dict[str, Any]:
    """Writes features to the file `out`, and returns what `hvdtrain embed --json` prints.

    Unreadable files are left out, and listed under `errors`. Keywords work as in `evaluate`.
    """
    with _model_options(EmbedOptions, run, options) as given:
        return calls.embed(given, _image_paths(images))


def audit(source: Location | None = None, **options: Any) -> dict[str, Any]:
    """Writes an audit to the folder `out`, and returns what `hvdtrain audit --json` prints. Keywords are its flags."""
    return calls.audit(
        flags.options_from_keywords(AuditOptions, options), None if source is None else flags.path(source)
    )


def export(
    run: Location | None = None, out_dir: Location | None = None, *, device: str = "auto", **options: Any
) -> Path:
    """Exports a model, and returns the SavedModel's folder, or the model's file for `format="onnx"`.

    Keywords work as in `evaluate`. The export itself runs on the CPU. `device` is the device for the other calls in
    this process, and is needed here because TensorFlow chooses its devices only once per process.
    """
    with _model_options(ExportOptions, run, options) as given:
        devices = flags.options_from_keywords(DeviceOptions, {"device": device})
        return calls.export(given, None if out_dir is None else flags.path(out_dir), devices)


def _image_paths(images: Location | Iterable[Location]) -> list[Path]:
    paths = list(images) if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    if not paths or not all(isinstance(it, str | os.PathLike) for it in paths):
        raise InputError("give images: the path of a file or a folder, or a list of those.")
    return [flags.path(it) for it in paths]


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
    """Yields a copy of keywords or a table with each function, class or task replaced by a registered name."""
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
