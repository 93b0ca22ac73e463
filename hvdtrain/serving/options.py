"""The options of the commands that use a trained model. Each field is the flag of the same name."""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain.datasets.prepare.settings import SourceOptions
from hvdtrain.flags import OneOf, at_least, flag_group, path, share, switch
from hvdtrain.runs.options import DeviceOptions
from hvdtrain.serving.sources import ModelSource

_main = flag_group(None)
_view = flag_group("in place of what the model was evaluated with")
_CROPS = OneOf("squash", "center", "snapped", "rect")


@dataclass(frozen=True)
class ScoringOptions(DeviceOptions, ModelSource):
    """The options of `eval`. A field that is None takes its value from the run."""

    checkpoint: str | None = _main(
        None, str, "WHICH", "latest, best, all or a step (default: latest; with plateau, best)"
    )
    data_dir: Path | None = _main(None, path, "D", "prepared data, or labelled photos (default: the run's data)")
    label_base: int | None = _main(
        None, OneOf(0, 1), None, "the first label in records from other tools, if that is ambiguous"
    )
    details: Path | None = _main(None, path, "DIR", "write per-class scores, confusions and every mistake to DIR")
    folder: str | None = _view(
        None, str, "SIZE", "the size folder in --data_dir (default for pretrained weights: the largest)"
    )
    prefix: str | None = _view(None, str, "SPLIT", "the split to score, such as train or validation")
    batch_size: int | None = _view(None, at_least(1), "N", "the batch size per rank")
    image_size: int | None = _view(None, at_least(1), "PX", "the side of the crop")
    crop: str | None = _view(None, _CROPS, None, "how to crop, like the table's eval.crop")
    precision: str | None = _view(
        None, OneOf("fp32", "fp16", "bf16"), None, "default: as trained, but fp32 for fp16 on a CPU"
    )


@dataclass(frozen=True)
class PredictOptions(DeviceOptions, ModelSource):
    top_k: int = _main(5, at_least(1), "K", "how many classes to list (default: {default})")
    batch_size: int = _main(32, at_least(1), "N", "images per batch (default: {default})")


@dataclass(frozen=True)
class EmbedOptions(DeviceOptions, ModelSource):
    out: Path | None = _main(None, path, "FILE.npz", "the file to write")
    prefix: str | None = _main(None, str, "SPLIT", "the split of a prepared set (default: all of them)")
    batch_size: int = _main(32, at_least(1), "N", "images per batch (default: {default})")


@dataclass(frozen=True)
class AuditOptions(DeviceOptions, SourceOptions):
    out: Path | None = _main(None, path, "DIR", "the folder to write")
    pretrained: str = _main(
        "facebook/dinov2-small", str, "SOURCE", "the model whose features are compared (default: {default})"
    )
    similarity: float = _main(0.92, share, "X", "the least cosine similarity of near copies (default: {default})")
    batch_size: int = _main(32, at_least(1), "N", "images per batch (default: {default})")


@dataclass(frozen=True)
class ExportOptions(ModelSource):
    format: str = _main("savedmodel", OneOf("savedmodel", "onnx", "timm", "transformers"), None, "default: {default}")
    crop: str | None = _view(None, _CROPS, None, "how to crop, like the table's eval.crop")
    flip_average: bool | None = _view(None, switch, None, "whether to average the logits over the mirror image")
