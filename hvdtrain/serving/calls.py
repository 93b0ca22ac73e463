"""The entry points of `eval`, `predict` and `export`. Each claims its device before it imports TensorFlow."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdtrain.cluster.compile_cache import use_compile_cache
from hvdtrain.cluster.devices import claim_device
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.datasets.sources.trees import list_images
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.serving.options import ExportOptions, PredictOptions, ScoringOptions

Scored = list[tuple[int | None, dict[str, Any]]]  # each checkpoint's step and scores


def evaluate(options: ScoringOptions) -> Scored:
    cluster, watchdog = join_job(options)
    with watchdog:
        from hvdtrain.serving.scoring import score

        return score(options, cluster)


def scores_document(scored: Scored, options: ScoringOptions) -> Any:
    return [{"step": step, **scores} for step, scores in scored] if options.checkpoint == "all" else scored[0][1]


def predict(options: PredictOptions, paths: Sequence[Path]) -> list[dict[str, Any]]:
    files = list_images(paths)
    use_compile_cache(options)
    claim_device(options)
    from hvdtrain.serving import prediction

    return list(prediction.predict(options.load(), files, options.top_k, options.batch_size))


def export(options: ExportOptions, out_dir: Path | None, device: DeviceOptions) -> Path:
    if out_dir is None:
        if options.run is None:
            raise InputError("give a run folder, or --pretrained and a folder to write to.")
        out_dir = options.run / "export"
    for module in ("tf2onnx", "onnxruntime") if options.format == "onnx" else ():
        require_extra("onnx", module, "--format onnx")
    claim_device(device)
    import tensorflow as tf

    if options.format == "onnx":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to Microsoft unless this is set before import
        from hvdtrain.serving.onnx_export import export_onnx as write
    else:
        from hvdtrain.serving.export import export as write
    # The calling program may have a GPU, whose kernels and layouts must stay out of the graph.
    with tf.device("/CPU:0"):
        return write(options.load(), out_dir)
