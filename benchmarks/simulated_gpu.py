"""How well the host keeps a GPU busy, on the simulated one. Its times are the host's, and none is a GPU's speed."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.photos import prepare_photos
from tests.jobs import train
from tests.simulated_gpu import build, horovod_build
from tests.simulated_gpu.probe import MAX_STEPS, STEPS, report_of

BATCH = 256


def probe(scratch, table, phase, *flags, ranks=1, **variables):
    """Returns the counters of thirty steps."""
    table = table | {"ranks": ranks, "phases": [{"epoch": [0, 100], "lr": 0.01} | phase], "eval": {"enabled": False}}
    machine = horovod_build.environment() if ranks > 1 else build.environment()
    env = machine | {"XLA_FLAGS": "--xla_gpu_autotune_level=0", "HVDTRAIN_CACHE": str(scratch)} | variables
    flags = [*flags, "--max_steps", MAX_STEPS, "--display_every", 100, "--device_cache_gb", 0, "--input_workers", 0]
    run = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    job = train(table, scratch / "photos", run, *flags, env=env, module="tests.simulated_gpu.probe", ranks=ranks)
    return report_of(job)["steps"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.simulated_gpu", description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of full-size ImageNet photos")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        prepare_photos(args.photos, scratch / "photos", training_images=2 * BATCH)
        resnet = {"model": "resnet50"}, {"batch_size": 32, "image_size": 128, "data_dir": "160"}

        alone = probe(scratch, *resnet, PROBE_STEP_SECONDS="0.1")
        print(f"Times dry in {STEPS} steps of 100 ms: {alone.get('ran_dry', 0):.0f}")
        print(f"Large copies from pageable memory: {alone.get('large_pageable_copies', 0):.0f}")
        print(f"Submissions a step: {alone['submissions'] / STEPS:.0f}")

        pair = probe(scratch, *resnet, "--overlap", ranks=2, PROBE_STEP_SECONDS="0.4", PROBE_ALLREDUCE_SECONDS="0.196")
        print(f"Blocking copies in overlapped steps: {pair.get('blocking_copies', 0):.0f}")
        print(f"Overlapped step, 400 ms of compute and 196 of allreduce: {1000 * pair['seconds'] / STEPS:.0f} ms")

        toy = {"model": "tests.user_models:without_dropout"}
        plain = {"batch_size": BATCH, "image_size": 224, "data_dir": "320"}
        for title, phase, flags in [
            ("no RandAugment", plain, []),
            ("RandAugment on the device", plain | {"randaugment": {}}, []),
            ("RandAugment on the host", plain | {"randaugment": {}}, ["--no-device_augment"]),
        ]:
            seconds = probe(scratch, toy, phase, *flags)["cpu_seconds"]
            print(f"Host time an image from the cache, {title}: {1e6 * seconds / (STEPS * BATCH):.0f} us")


if __name__ == "__main__":
    main()
