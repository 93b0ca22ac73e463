"""The options for how a run is carried out; the table defines what it computes.

Each field is the flag of the same name.
"""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain.flags import (
    OneOf,
    accuracy,
    at_least,
    bare_switch,
    count_or_all,
    flag_group,
    path,
    seconds,
    step_span,
    switch,
)
from hvdtrain.strategy.overrides import Overrides

DEFAULT_DATA_DIR = Path("/opt/ml/input/data/training")
DEFAULT_LOG_DIR = Path("/opt/ml/model/imagenet_resnet")

_main = flag_group(None)
_device = flag_group("the device")
_speed = flag_group("speed")
_logs = flag_group("logs and checkpoints (0 steps means once an epoch)")
_stopping = flag_group("stopping")
_COUNT = at_least(0)
_POSITIVE_COUNT = at_least(1)
_AMOUNT = at_least(0.0)


@dataclass(frozen=True)
class DeviceOptions:
    device: str = _device(
        "auto", OneOf("auto", "cpu", "gpu"), None, "the device to compute on (default: a GPU if there is one)"
    )
    num_intraop_threads: int | None = _device(
        None, _COUNT, "N", "threads within one operation (default: this rank's share of the cores)"
    )
    num_interop_threads: int | None = _device(
        None, _COUNT, "N", "how many operations may run at once (default: 1 or 2)"
    )
    gpu_memory_limit: int | None = _device(
        None, _POSITIVE_COUNT, "MB", "the most GPU memory that a rank may use (default: grow as needed)"
    )
    deterministic: bool = _device(False, switch, None, "use bit-exact kernels on a GPU, at some cost in speed")
    share_gpu: bool = _device(False, switch, None, "let several ranks use one GPU, which is slow and meant for tests")
    compile_cache: str | None = _device(
        None,
        str,
        "DIR_OR_none",
        "the folder that caches compiled programs (default: on a GPU, ~/.cache/hvdtrain/compiled)",
    )
    as_ranks: int | None = None  # only `bench` has this flag
    overlap: bool | None = None  # only the commands that train have this flag


@dataclass(frozen=True)
class CommonOptions(Overrides):
    label_base: int | None = _main(
        None, OneOf(0, 1), None, "the lowest label in records written by other tools, if that is ambiguous"
    )
    json: bool = _main(False, bare_switch, None, "print one JSON document and nothing else")


@dataclass(frozen=True)
class JobOptions(DeviceOptions, CommonOptions):
    """The options that affect the speed of a step, which `train` and `bench` share."""

    data_dir: Path = _main(
        DEFAULT_DATA_DIR, path, "D", "the folder with a subfolder for each image size (default: {default})"
    )
    stage_dir: Path | None = _speed(None, path, "D", "copy the shards to this local folder on each host first")
    warm: bool = _speed(
        True, switch, None, "warm the page cache by reading the shards once in the background (default: on)"
    )
    input_workers: int | None = _speed(
        None,
        _COUNT,
        "N",
        "input processes per rank; 0 uses threads (default: one per core, if a rank has more than two cores)",
    )
    cache_gb: float | None = _speed(
        None,
        _AMOUNT,
        "GB",
        "memory for caching decoded images on each host; 0 disables the cache (default: half of the spare memory)",
    )
    device_cache_gb: float | None = _speed(
        None, _AMOUNT, "GB", "keep a training set of up to this size on the device (default: 2 on a GPU, 0 on a CPU)"
    )
    device_augment: bool | None = _speed(
        None, switch, None, "apply RandAugment on the device (default: on a GPU, unless --deterministic)"
    )
    overlap: bool | None = _speed(
        None, switch, None, "start the allreduce during the backward pass (default: on several hosts)"
    )
    whole_slices: bool = _speed(
        False, switch, None, "never cut a slice to share it evenly, so that batch norm sees the same on any rank count"
    )
    bucket_mb: float = _speed(
        32, at_least(0.001), "MB", "the size of the gradients sent in one allreduce (default: {default})"
    )


@dataclass(frozen=True)
class BenchOptions(JobOptions):
    warm: bool = _speed(False, switch, None, "read the shards in the background while measuring (default: off)")
    seconds: float = _main(5, at_least(0.01), "X", "the duration of each measurement (default: {default})")
    out: Path | None = _main(None, path, "FILE", "also write the JSON here, for `hvdtrain plan --bench`")
    as_ranks: int | None = _main(
        None,
        at_least(2),
        "N",
        "imitate one of N ranks in a single process, and time its share of the batch, its graph and its collectives",
    )


@dataclass(frozen=True)
class TrainOptions(JobOptions):
    log_dir: Path | None = _main(
        None, path, "L", f"the run folder, which may contain {{time}} and {{ranks}} (default: {DEFAULT_LOG_DIR})"
    )
    model_dir: str | None = _main(
        None, str, "L", "passed by SageMaker; used as the run folder if it is a local path and --log_dir is not given"
    )
    clear_log: bool = _main(False, switch, None, "first delete what hvdtrain wrote in --log_dir")
    clear_once: str | None = _main(
        None, str, "NAME", "make --clear_log act only once across all starts that give this NAME"
    )

    display_every: int | None = _logs(100, _COUNT, "STEPS", "print every nth step (default: {default})")
    log_every: int | None = _logs(
        None, _COUNT, "STEPS", "write every nth step to the logs and the tracker (default: --display_every)"
    )
    save_summary_steps: int = _logs(1000, _COUNT, "STEPS", "write every nth step to TensorBoard (default: {default})")
    save_checkpoints_steps: int = _logs(1000, _COUNT, "STEPS", "steps between checkpoints (default: {default})")
    save_checkpoints_minutes: float = _logs(
        10, _AMOUNT, "X", "minutes between checkpoints; 0 disables timed checkpoints (default: {default})"
    )
    keep_checkpoints: int = _logs(
        3,
        count_or_all,
        "N",
        "how many checkpoints to keep besides the best; 0 or all keeps every checkpoint (default: {default})",
    )
    replicate_checkpoints: bool = _logs(False, switch, None, "keep the newest checkpoint on every host")
    export_checkpoints: bool = _logs(
        False, switch, None, "export the model and its feature extractor at each checkpoint"
    )
    tensorboard: bool = _logs(True, switch, None, "write TensorBoard events (default: on)")
    tracker: str | None = _logs(
        None, OneOf("mlflow", "wandb"), None, "send the table, the metrics and the result to this experiment tracker"
    )
    tracker_timeout: float = _logs(
        20, seconds, "TIME", "how long to wait for the tracker at the end of the run (default: {default} s)"
    )
    log_samples: bool = _logs(False, switch, None, "record each step's sample indices in metrics.jsonl")
    profile_batches: tuple[int, int] | None = _logs(None, step_span, "FIRST,LAST", "profile these steps")
    verbosity: int = _logs(
        1, OneOf(0, 1, 2), None, "0 prints only warnings and errors; 2 also prints TensorFlow's logs"
    )

    max_steps: int | None = _stopping(None, _COUNT, "N", "save and stop at step N; the schedule is unchanged")
    time_limit: float | None = _stopping(
        None, seconds, "TIME", "save and exit with code 75 after this long, as in 600, 90m, 2h or 1:30:00"
    )
    target_top1: float | None = _stopping(
        None, accuracy, "X", "finish at the first evaluation that reaches this top-1 accuracy, as in 0.759 or 75.9"
    )
    target_top5: float | None = _stopping(
        None, accuracy, "X", "like --target_top1, for top-5 accuracy; if both are given, both must be met"
    )
    hang_timeout: float = _stopping(
        300, seconds, "TIME", "end the job after this long without progress (default: {default} s)"
    )
    slow_timeout: float = _stopping(
        1800, seconds, "TIME", "the hang timeout while compiling or saving (default: {default} s)"
    )
