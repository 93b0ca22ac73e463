import pytest

from tests.jobs import small_table, train

# Every option that has state or randomness of its own. 6 slices on 3 ranks accumulate, and the buckets are several.
DEMANDING = small_table(
    ema=0.9,
    optimizer="adamw",
    clip_norm=1,
    label_smoothing=0.1,
    every_phase={"data_dir": "24", "mixup": 0.4, "cutmix": 1, "color_jitter": 0.2, "randaugment": {}},
)
FLAGS = ["--bucket_mb", 0.002, "--log_samples"]


@pytest.fixture(scope="session")
def straight(tiny_data, tmp_path_factory):
    """The run folder of DEMANDING, uninterrupted on 3 ranks."""
    log_dir = tmp_path_factory.mktemp("straight") / "run"
    train(DEMANDING, tiny_data, log_dir, *FLAGS, "--keep_checkpoints", "all", ranks=3, faults=[{"do": "jitter"}])
    return log_dir
