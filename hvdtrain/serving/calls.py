"""The entry points of the commands that use a trained model. Each claims its device before it imports TensorFlow."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.cluster.compile_cache import use_compile_cache
from hvdtrain.cluster.devices import claim_device
from hvdtrain.cluster.watchdog import join_job
from hvdtrain.datasets.paths import require_local
from hvdtrain.datasets.sources.trees import list_images
from hvdtrain.errors import InputError
from hvdtrain.extras import require_extra
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.serving.options import AuditOptions, EmbedOptions, ExportOptions, PredictOptions, ScoringOptions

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


def embed(options: EmbedOptions, paths: Sequence[Path]) -> dict[str, Any]:
    if options.out is None or options.out.suffix != ".npz":
        raise InputError("give --out FILE.npz, the file to write.")
    require_local(options.out)
    cluster, watchdog = join_job(options)
    with watchdog:
        from hvdtrain.serving import embedding

        return embedding.embed(options, paths, cluster)


def audit(options: AuditOptions, source: Path | None) -> dict[str, Any]:
    if options.out is None:
        raise InputError("give --out DIR, the folder to write.")
    require_local(options.out)
    require_extra("audit", "sklearn", "`audit`", "scikit-learn")
    require_extra("audit", "faiss", "`audit`", "faiss-cpu")
    cluster, watchdog = join_job(options)
    with watchdog:
        from hvdtrain.serving.audit import auditing

        return auditing.audit(source, options, cluster)


def export(options: ExportOptions, out_dir: Path | None, device: DeviceOptions) -> Path:
    if out_dir is None:
        if options.run is None:
            raise InputError("give a run folder, or --pretrained and a folder to write to.")
        out_dir = options.run / "export"
    for module in ("tf2onnx", "onnxruntime") if options.format == "onnx" else ():
        require_extra("onnx", module, "--format onnx")
    claim_device(device)
    import tensorflow as tf

    # The calling program may have a GPU, whose kernels and layouts must stay out of the graph.
    with tf.device("/CPU:0"):
        trained = options.load()
        changes = {key: it for key in ("crop", "flip_average") if (it := getattr(options, key)) is not None}
        trained = replace(trained, view=trained.view.model_copy(update=changes))
        if options.format == "onnx":
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before its import, or ONNX Runtime reports to Microsoft
            from hvdtrain.serving.onnx_export import export_onnx

            return export_onnx(trained, out_dir)
        if options.format == "savedmodel":
            from hvdtrain.serving.export import export as export_saved_model

            return export_saved_model(trained, out_dir)
        from hvdtrain.serving.hub_export import export_for

        return export_for("timm" if options.format == "timm" else "transformers", trained, out_dir)
