"""Prepares a run's details for mistakes.html."""

import numpy as np

from hvdtrain.runs.charts import Curve, chart_svg, colour
from hvdtrain.runs.details import Details

_LARGEST_MATRIX = 20
_FEW_IMAGES = 0.01  # a share of all predictions; the accuracy of a smaller bin is mostly noise


class Findings:
    MOST_CLASSES = 2000
    MOST_CONFUSIONS = 100

    def __init__(self, details: Details) -> None:
        self.details = details
        self.is_multi_label = "map" in details.scores
        self.classes = sorted(  # the worst first
            (it for it in details.classes if it.images or it.predicted),
            key=lambda it: (
                not it.images,
                (it.average_precision if self.is_multi_label else it.recall) or 0,
                -it.images,
            ),
        )
        self.confusions = [it for it in details.confusions if it.actual != it.predicted]
        self.counts = {(it.actual, it.predicted): it.images for it in details.confusions}
        labels = sorted({label for pair in self.counts for label in pair})
        self.matrix_labels = labels if len(labels) <= _LARGEST_MATRIX and not self.is_multi_label else []
        answers = sum(it.answers for it in details.calibration)
        self.calibration_bins = [it for it in details.calibration if it.answers >= _FEW_IMAGES * answers]

    @property
    def note_on_classes(self) -> str:
        recalls = np.array([it.recall for it in self.classes if it.images], float)
        notes = []
        if len(recalls) > _LARGEST_MATRIX:
            notes.append(f"The median recall is {np.median(recalls):.0%}.")
            notes.append(
                f"{(recalls < 0.5).sum():,} classes are under 50%, and {(recalls == 0).sum():,} are never found."
            )
        if len(self.classes) > self.MOST_CLASSES:
            notes.append(f"These are the worst {self.MOST_CLASSES:,}; classes.csv has all.")
        return " ".join(notes)

    @staticmethod
    def tint(share: float, is_right: bool) -> str:
        """Returns a cell's colour. The square root makes a confusion of a few percent visible."""
        return f"{colour(0)}{round(150 * share):02x}" if is_right else f"{colour(1)}{round(220 * share**0.5):02x}"

    def calibration_svg(self) -> str:
        confidence, accuracy = 100 * np.array([(it.confidence, it.accuracy) for it in self.calibration_bins]).T
        ideal = Curve(np.array([0, 100]), np.array([0, 100]), "#8c959f", line=":")
        curves = [ideal, Curve(confidence, accuracy, colour(0), True)]
        return chart_svg(curves, [], 100, xlabel="confidence, %", ylim=(0, 100))

    @property
    def note_on_calibration(self) -> str:
        gap = 100 * (self.details.calibration_error or 0)
        note = f"Under the dotted line, the model is surer than it should be. The mean gap is {gap:.1f} points."
        if len(self.calibration_bins) < len(self.details.calibration):
            note += f" Bins with under {_FEW_IMAGES:.0%} of the answers are not drawn."
        return note
