"""`hvdtrain eval`: scores checkpoints or pretrained weights, on any number of ranks."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.cluster.connect import Cluster
from hvdtrain.datasets.class_matching import LabelMap
from hvdtrain.datasets.paths import require_existing, some_of
from hvdtrain.datasets.shards.downloads import download
from hvdtrain.datasets.shards.fetching import open_folder
from hvdtrain.datasets.shards.names import TRAIN
from hvdtrain.datasets.shards.splits import Split, open_split
from hvdtrain.engine import kernels
from hvdtrain.engine.learner import Weights
from hvdtrain.engine.network import Network
from hvdtrain.errors import InputError
from hvdtrain.input.evaluation_batches import EvaluationSet
from hvdtrain.locations import user_path
from hvdtrain.metrics.findings import find_details
from hvdtrain.metrics.wording import describe_only_answer
from hvdtrain.models.pretrained import Pretrained
from hvdtrain.models.registry import build_model
from hvdtrain.runs.checkpoint import RunState
from hvdtrain.runs.details import refuse_foreign_files, write_details
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.options import DEFAULT_DATA_DIR
from hvdtrain.serving.options import ScoringOptions
from hvdtrain.serving.photos import holds_photos, pack_photos
from hvdtrain.serving.preprocessing import shown_shape
from hvdtrain.stores.path import StorePath
from hvdtrain.strategy.loading import stored_table
from hvdtrain.strategy.table import Synthetic
from hvdtrain.strategy.user_code import TRUSTED_CODE, is_trusted
from hvdtrain.tasks.evaluation import Evaluator, UserMetric
from hvdtrain.tasks.neighbours import NeighbourEvaluator
from hvdtrain.terminal import say, warn

_PRETRAINED_BATCH = 32


def score(options: ScoringOptions, cluster: Cluster) -> list[tuple[int | None, dict[str, Any]]]:
    """Returns the step and the scores of each checkpoint. Only rank 0 needs access to the run folder."""
    with tempfile.TemporaryDirectory() as scratch:
        return _score(options, cluster, Path(scratch))


def _score(options: ScoringOptions, cluster: Cluster, scratch: Path) -> list[tuple[int | None, dict[str, Any]]]:
    models = options.load_each()
    results = []
    prepared = None
    if options.details and cluster.rank == 0:
        _check_details_folder(options.details, options.checkpoint)
    if options.data_dir is None:
        trained_on = RunFolder(options.run).read_summary().get("data_dir") if options.run else None
        options = replace(options, data_dir=cluster.broadcast(user_path(trained_on or DEFAULT_DATA_DIR)))
    while loaded := cluster.broadcast(next(models, None) if cluster.rank == 0 else None):
        trained, state = loaded
        if state and trained.spec.projection:  # its neighbours vote for the classes that it was scored on
            trained = replace(trained, spec=replace(trained.spec, class_names=tuple(state.model["class_names"])))
        trained.require_classes()
        network, evaluator = prepared = prepared or _prepare(options, cluster, trained, state, scratch)
        with cluster.pulse.doing("evaluating", slow=True):
            scores = evaluator.evaluate(Weights.of(network, trained.tensors))
        assert scores is not None
        step = state.step if state else None
        summary = scores.summary() | evaluator.subset_field
        results.append((step, summary))
        if cluster.rank == 0 and (only := scores.only_answer(trained.spec.class_names)):
            warn(("" if step is None else f"step {step}: ") + describe_only_answer(_as_in_training(only, state)))
        if cluster.rank == 0 and options.details:
            with cluster.pulse.doing("writing the details", slow=True), _writing(options.details):
                names = trained.spec.class_names
                source = evaluator.data.source
                details, mistakes = find_details(scores, names, source, step, cluster.pulse.tick)
                write_details(options.details, replace(details, scores=summary), mistakes)
            say(
                f"{options.details}: each class's scores, the confusions, calibration and {len(mistakes):,} mistake(s)."
            )
    return results


def _as_in_training(only: dict[str, Any], state: RunState | None) -> dict[str, Any]:
    """Returns the finding that the model predicts only one class, with `is_majority` as the run recorded it.

    The run knew the majority class of its training data, which a balanced evaluation set does not show."""
    noted = state and state.evaluation and state.evaluation.get("only_answer")
    return only | {"is_majority": noted["is_majority"]} if noted and noted["name"] == only["name"] else only


def _check_details_folder(folder: Path, checkpoint: str | None) -> None:
    """Checks that --details can be written. This comes before the evaluation, which may take a long time."""
    if checkpoint == "all":
        raise InputError("--details is for one checkpoint. Give --checkpoint latest, best or a step.")
    with _writing(folder):
        refuse_foreign_files(folder)
        if not isinstance(folder, StorePath):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"--details {folder}: cannot be written: {error.strerror}.") from error


def _prepare(
    options: ScoringOptions, cluster: Cluster, trained: Pretrained, state: RunState | None, scratch: Path
) -> tuple[Network, Evaluator]:
    table = stored_table(state.table) if state else None
    size = options.image_size and (options.image_size, options.image_size)
    view = trained.view.model_copy(
        update={"image_size": size or trained.view.image_size, "crop": options.crop or trained.view.crop}
    )
    spec = trained.spec
    label_map = None
    source: Split | Synthetic
    if table and table.synthetic:
        source = table.synthetic
    else:
        assert options.data_dir is not None
        folder = options.folder or (table.eval.data_dir if table else _largest_size(options.data_dir))
        prefix = options.prefix or (table.eval.prefix if table else "validation")
        data_dir = options.data_dir
        label_base = options.label_base
        if holds_photos(data_dir, folder):
            data_dir, folder, prefix = pack_photos(options, spec.white, cluster, scratch)
            label_base = None
        _require_split(data_dir, folder, prefix)
        source = open_split(data_dir, folder, prefix, label_base, cluster.pulse.tick)
        label_map = _label_map(source, trained, options.data_dir, speaks=cluster.rank == 0)
        with cluster.pulse.doing("fetching the data", slow=True):
            download([source] if cluster.local_rank == 0 else [], cluster.pulse.tick)
        spec = replace(spec, input_shape=shown_shape(view))
    is_gpu = cluster.device.is_gpu
    usual = "fp32" if trained.precision == "fp16" and not is_gpu else trained.precision  # fp16 is slow on a CPU
    model = build_model(spec, options.precision or usual)
    kernels.install(model, spec.name)
    neighbours = table.eval.knn if table else None
    network = Network(model, spec, separate_head=bool(neighbours))
    data = EvaluationSet(source, view, options.batch_size or (table.eval.batch_size if table else _PRETRAINED_BATCH))
    xla = is_gpu and not (table and table.xla is False)
    metrics = _trusted_metrics(table.eval.metrics if table else (), speaks=cluster.rank == 0)
    if neighbours:
        labelled = open_split(data_dir, folder, TRAIN, label_base, cluster.pulse.tick)
        if prefix == TRAIN:
            raise InputError("this run is scored by nearest neighbours, and the images of `train` are the voters.")
        return network, NeighbourEvaluator(
            network, data, cluster, xla, label_map, metrics, labelled, label_map, neighbours
        )
    return network, Evaluator(network, data, cluster, xla, label_map, metrics)


def _trusted_metrics(names: Sequence[str], speaks: bool) -> list[UserMetric]:
    """Returns the run's custom metrics that the user trusts.

    Importing the others would let a run folder execute code."""
    if speaks and (others := [name for name in names if not is_trusted(name)]):
        say(f"Leaving out the run's own metrics {some_of(others)}. If you trust that code, name it in {TRUSTED_CODE}.")
    return [UserMetric(name) for name in names if is_trusted(name)]


def _require_split(data_dir: Path, folder: str, prefix: str) -> None:
    """Raises InputError if the folder lacks the split, and suggests a --prefix that it has.

    A test set that comes as plain class folders is prepared as `train`, and the user should score all of that split."""
    require_existing(data_dir)
    splits = open_folder(data_dir / folder).shards
    if splits and prefix not in splits:
        raise InputError(
            f"{data_dir / folder}: has no {prefix!r} split, only {some_of(splits)}. "
            f"To score {'that' if len(splits) == 1 else 'one of them'}, give --prefix {max(splits)}."
        )


def _label_map(split: Split, trained: Pretrained, data_dir: Path, speaks: bool) -> LabelMap:
    try:
        split.require_white(trained.spec.white)
        label_map = split.matched_to(trained.spec.class_names, trained.spec.multi_label)
    except InputError as error:
        raise InputError(f"{data_dir}: {error}") from error
    if speaks and label_map.basis:
        say(f"{data_dir}: {label_map.basis}.")
    if speaks and label_map.competing is not None:
        say(
            f"{data_dir}: has the classes of {label_map.subset}. As in its paper, only those "
            f"{len(label_map.competing)} of the model's {trained.spec.classes:,} outputs compete."
        )
    return label_map


def _largest_size(data_dir: Path) -> str:
    return max((entry.name for entry in data_dir.glob("*") if entry.name.isdecimal()), key=int, default=".")
