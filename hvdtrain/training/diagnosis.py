"""The part of `hvdtrain doctor` that runs on each rank. It runs real collectives and reports what the rank sees.

Rank 0 prints the findings as one line of JSON. The arguments are the device, and `train` for --gpu_check."""

import json
import os
import statistics
import sys
import time
from typing import Any

from hvdtrain.cluster.connect import Cluster, connect
from hvdtrain.cluster.devices import import_tensorflow
from hvdtrain.errors import ERROR_PREFIX, EXIT_DONE, HvdtrainError
from hvdtrain.terminal import say

_LARGE_FLOATS = 2**22  # 16 MiB, about a gradient bucket
_ROUNDS = 5


def diagnose(cluster: Cluster) -> dict[str, Any]:
    small_seconds, small_is_right = _allreduce(cluster, 1)
    large_seconds, large_is_right = _allreduce(cluster, _LARGE_FLOATS)
    own = {
        "rank": cluster.rank,
        "host": cluster.host,
        "device": cluster.device.model,
        "cores": len(os.sched_getaffinity(0)),
        "machine_cores": os.cpu_count(),
        "nccl": cluster.has_nccl,
        "sums_are_right": small_is_right and large_is_right,
    }
    speed = {"latency_seconds": small_seconds, "bytes_per_second": 4 * _LARGE_FLOATS / large_seconds}
    transport, warning = cluster.nccl_transport()
    return {
        "ranks": cluster.allgather(own),
        "allreduce": speed if cluster.size > 1 else None,
        "nccl_transport": transport or None,
        "nccl_warning": warning,
    }


def _allreduce(cluster: Cluster, floats: int) -> tuple[float, bool]:
    """Returns the median time of an allreduce, and whether its sum was right. Each rank adds a different value."""
    tf = import_tensorflow()
    seconds = []
    with tf.device(cluster.device.name):
        own = tf.fill([floats], cluster.rank + 1.0)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            total = cluster.allreduce(own, f"doctor_{floats}")
            total[0].numpy()  # waits for the device
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), bool((total.numpy() == cluster.size * (cluster.size + 1) / 2).all())


def main() -> int:
    try:
        cluster = connect(sys.argv[1])
    except HvdtrainError as error:
        say(f"{ERROR_PREFIX}{error}")
        return error.exit_code
    findings = diagnose(cluster)
    if sys.argv[2:] == ["train"]:
        from hvdtrain.training.gpu_check import check_training  # TensorFlow must not be imported before `connect`

        findings["training"] = check_training(cluster)
    if cluster.rank == 0:
        print(json.dumps(findings), flush=True)
    return EXIT_DONE


if __name__ == "__main__":
    sys.exit(main())
