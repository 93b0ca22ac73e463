"""Runs `tune`: joins the other ranks, surveys the data, takes measurements and writes the table."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hvdtrain.cluster.connect import Cluster
from hvdtrain.cluster.environment import launched_rank
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.datasets.paths import require_local
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.install.gpus import gpu_models
from hvdtrain.runs.clock import Clock
from hvdtrain.strategy.values import means_nothing
from hvdtrain.terminal import duration, say
from hvdtrain.training.stopping import StopRequests
from hvdtrain.tuning.measurements import Log, Measurement, log_beside, read_log, write_file
from hvdtrain.tuning.networks import affordable_design, default_model, default_weights, operations_a_second
from hvdtrain.tuning.options import TuneOptions, TuningOptions
from hvdtrain.tuning.recipe import Machine, Recipe
from hvdtrain.tuning.survey import survey_data
from hvdtrain.tuning.tuner import Request, Tuner, first_table
from hvdtrain.tuning.writing import describe_augmentation, describe_rate, describe_sizes, document, table_text


def tune(options: TuneOptions) -> dict[str, Any]:
    """Tunes and writes a table, and returns a summary. Call it inside `noting_stop_signals`."""
    clock = Clock()
    out = options.out
    if options.budget is None or out is None:
        raise InputError("give --budget, the time that the run may take, and --out, the table to write.")
    require_local(out)
    request = options.request()
    is_first = launched_rank() == 0
    earlier = finished_log(out, request, "--overwrite") if is_first and not options.overwrite else None
    if is_first and out.is_dir():
        raise InputError(f"--out {out}: is a folder. Name the table's file.")
    cluster, watchdog = join_job(options)
    with watchdog:
        tuning = Tuning(options, cluster, clock, StopRequests(clock, None))
        if earlier := cluster.broadcast(earlier):
            if (earlier.data, earlier.machine) != (tuning.data.fingerprint, asdict(tuning.machine)):
                raise InputError(
                    f"{out}: was tuned for other data or ranks. Choose another --out, or give --overwrite."
                )
            tuning.tell(f"{out} is already tuned.")
        result = earlier.result if earlier else tuning.write(out)
    assert result is not None
    return {"table": str(out), **result}


def finished_log(table: Path, request: dict[str, Any], replacing_flag: str) -> Log | None:
    """Returns the log of an existing table that was tuned for this request, or None if there is no table.

    Any other existing table raises InputError. It is not replaced, because the user may have edited it, or a run may
    depend on it."""
    if not os.access(table, os.F_OK):
        return None
    log = read_log(log_beside(table))
    if log is None or log.result is None:
        raise InputError(f"{table}: exists. Write elsewhere, or replace it with {replacing_flag}.")
    if changed := [key for key in sorted(request | log.request) if request.get(key) != log.request.get(key)]:
        raise InputError(
            f"{table}: was tuned with {changed[0]} {log.request.get(changed[0])}, and this command has "
            f"{request.get(changed[0])}. Write elsewhere, or replace it with {replacing_flag}."
        )
    return log


class Tuning:
    """Takes the measurements and writes the table. Every rank must make the same calls."""

    def __init__(
        self, options: TuningOptions, cluster: Cluster, clock: Clock, stop: StopRequests, is_ceiling: bool = False
    ) -> None:
        assert options.budget is not None
        require_extra("tune", "scipy", "The search for a rate")
        self._options = options
        self._cluster = cluster
        self._clock = clock
        self._stop = stop
        self._request = Request(options.budget, options.sizes, options.batch_size, options.lr, is_ceiling)
        self._unpaid = 0.0  # seconds that are already counted, or that count for neither tuning nor the run
        with cluster.pulse.doing("indexing the data", slow=True):
            data = survey_data(options.data_dir, options.label_base, cluster.pulse.tick)
        if len(set(cluster.allgather(data.fingerprint))) > 1:
            raise InputError(f"{options.data_dir}: holds other data on some hosts than on others.")
        self.data = data
        self.machine = _machine(cluster)

    def tell(self, message: str) -> None:
        if self._cluster.rank == 0 and getattr(self._options, "verbosity", True):
            say(message)

    def write(self, table: Path, request: dict[str, Any] | None = None) -> dict[str, Any]:
        from hvdtrain.tuning.lab import EngineLab

        cluster = self._cluster
        file = log_beside(table)
        log = Log(request=request or self._options.request(), data=self.data.fingerprint, machine=asdict(self.machine))
        stopped = cluster.broadcast(read_log(file) if cluster.rank == 0 else None)
        if stopped and stopped.model_copy(update={"measurements": {}, "operations_a_second": 0}) == log:
            log = stopped
        recipe = self._recipe(log)
        self.tell(
            f"Tuning {recipe.given['model']} for {duration(self._request.budget)} on {cluster.size} rank(s), each with "
            f"{recipe.machine.name}"
            + (f"; continuing after {len(log.measurements)} measurements" if log.measurements else "")
        )
        lab = EngineLab(self._options, cluster, self._stop, first_table(recipe, self._request))
        tuned = Tuner(recipe, self._request, lab, functools.partial(self._recall, log, file), self.tell).run()
        self.tell(describe_sizes(tuned))
        self.tell(describe_augmentation(tuned))
        self.tell(describe_rate(tuned, self._request))
        log.result = document(tuned, self._request)
        if cluster.rank == 0:
            write_file(table, table_text(tuned, self._request))
            log.save(file)
        cluster.barrier()
        return log.result

    def _recipe(self, log: Log) -> Recipe:
        """Chooses the network or the pretrained weights, unless the user has. The log keeps the speed that decided."""
        cluster = self._cluster
        machine = self.machine
        given = self._options.given_keys()

        def operations() -> float:
            if not log.operations_a_second:
                usual = "fp16" if machine.is_gpu else "bf16" if machine.has_fast_bf16 else "fp32"
                own = operations_a_second(machine.is_gpu, self._options.precision or usual)
                log.operations_a_second = min(cluster.allgather(own)) * cluster.size
            return log.operations_a_second * self._request.run_share * self._request.budget

        if self._request.is_ceiling and "pretrained" not in given:
            given["pretrained"] = default_weights(self.data, 0 if "model" in given else operations())
        size = 224
        is_student = False
        if not means_nothing(given.get("pretrained")):
            began = self._clock.this_start
            with cluster.pulse.doing("fetching the weights", slow=True):
                keys, size, is_student = cluster.broadcast(_keys_of_pretrained(given) if cluster.rank == 0 else None)
            given = keys | given
            self._unpaid = self._clock.this_start - began
        given = {"model": default_model(self.data, machine.is_gpu)} | given
        if given["model"] == "fastnet" and means_nothing(given.get("pretrained")):
            design = affordable_design(self.data, operations())
            given["model_options"] = design.options(self.data.classes) | given.get("model_options", {})
            size = design.size
        return Recipe(given, self.data, machine, size, is_unattended=self._request.is_ceiling, is_student=is_student)

    def _recall(self, log: Log, file: Path, question: object, measure: Callable[[], Measurement]) -> Measurement:
        key = Log.key_of(question)
        if key not in log.measurements or not log.measurements[key].answers(question):
            self._stop.leave_if_wanted()
            # A run started by a separate command will need as long as this process did to join its ranks and open its
            # data.
            joining = self._clock.this_start - self._unpaid if not (log.measurements or self._request.is_ceiling) else 0
            found = measure()
            now = self._clock.this_start
            found.cost = now - self._unpaid
            found.setup = found.setup + joining
            self._unpaid = now
            log.measurements[key] = self._cluster.broadcast(found)
            if self._cluster.rank == 0:
                log.save(file)
        return log.measurements[key]


def _machine(cluster: Cluster) -> Machine:
    device = cluster.device
    features = re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text())
    name = gpu_models().partition(",")[0] or "a GPU" if device.is_gpu else f"{device.cores} CPU core(s)"
    has_fast_bf16 = all(cluster.allgather(bool(features)))
    return Machine(cluster.size, device.is_gpu, has_fast_bf16 and not device.is_gpu, cluster.broadcast(name))


def _keys_of_pretrained(given: dict[str, Any]) -> tuple[dict[str, Any], int, bool]:
    """Returns the table keys that name the weights' model, its image size, and whether it is a student of features."""
    from hvdtrain.models.pretrained import load_pretrained
    from hvdtrain.models.spec import ModelSpec

    source = str(given["pretrained"])
    if "model" in given and (source == "keras" or source.endswith((".h5", ".keras"))):
        return {}, 224, False
    pretrained = load_pretrained(source, ModelSpec(given["model"], ()) if "model" in given else None)
    options = {"model_options": pretrained.spec.options} if pretrained.spec.options else {}
    return {"model": pretrained.spec.name, **options}, min(pretrained.view.image_size), bool(pretrained.spec.projection)
