"""Matches an evaluation's results to its images, to show where the model is wrong."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from hvdtrain.datasets.images import UnreadableImage, decode
from hvdtrain.datasets.shards.splits import Split
from hvdtrain.metrics.counting import calibration_error
from hvdtrain.metrics.multi_label import MultiLabelScores
from hvdtrain.metrics.single_label import SingleLabelScores
from hvdtrain.runs.details import Details, Mistake
from hvdtrain.strategy.table import Synthetic

Scores = SingleLabelScores | MultiLabelScores

_THUMBNAILS = 48
_THUMBNAIL_SIDE = 112


def find_details(
    scores: Scores, names: Sequence[str], source: Split | Synthetic, step: int | None, on_progress: Callable[[], None]
) -> tuple[Details, list[Mistake]]:
    """Returns the details, and a list of every mistake with the most confident first.

    This reads the record of each misclassified image.
    """
    mistakes = []
    for mistake in sorted(scores.mistakes(names), key=lambda it: -(it.confidence or 0)):
        name = source.source_name(mistake.record) if isinstance(source, Split) else f"vector {mistake.record}"
        mistakes.append(mistake._replace(source=name))
        on_progress()
    worst = mistakes[:_THUMBNAILS]
    if isinstance(source, Split):
        worst = [it._replace(thumbnail=thumbnail(source.read(np.array([it.record]))[0])) for it in worst]
    bins = scores.calibration()
    tables = scores.classes(names), scores.confusions(), bins
    return Details(step, scores.summary(), *tables, calibration_error(bins), len(mistakes), worst), mistakes


def thumbnail(encoded: bytes, side: int = _THUMBNAIL_SIDE) -> bytes | None:
    with suppress(UnreadableImage):  # Pillow rejects some files that TensorFlow's decoder accepted
        image = decode(encoded, side)
        out = io.BytesIO()
        image.thumbnail((side, side))
        image.save(out, "JPEG", quality=80)
        return out.getvalue()
    return None
