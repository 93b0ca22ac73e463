"""Finds near copies and doubtful labels among feature vectors, in about linear time."""

import warnings
from typing import NamedTuple

import faiss
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

_NEIGHBOURS = 4
_FOLDS = 5
_MOST_TO_FIT = 100_000  # images; a probe's memory grows with images times classes
_BLOCK = 4096
_INVERSE_PENALTY = 0.01  # strong enough that the probe cannot learn single wrong labels


class Copy(NamedTuple):
    row: int
    other: int
    similarity: float


class Verdicts(NamedTuple):
    """What a probe that has not seen an image makes of it."""

    suggested: np.ndarray
    confidence: np.ndarray  # that the likeliest other class is right, and not the label. NaN if there is no telling


def near_copies(features: np.ndarray, least_similarity: float) -> list[Copy]:
    """Returns the pairs whose cosine similarity is at least `least_similarity`, the most similar first.

    `features` have unit length. Their mean is taken out first, since some models give all images similar features."""
    centred = features - features.mean(axis=0) * len(features) / (len(features) + 10)  # two copies are not opposites
    faiss.normalize_L2(centred)
    index = faiss.IndexHNSWFlat(features.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
    index.add(centred)
    similarities, others = index.search(centred, 1 + _NEIGHBOURS)
    pairs = {}
    for row, place in np.argwhere(similarities >= least_similarity).tolist():
        if (other := int(others[row, place])) != row:
            pairs[min(row, other), max(row, other)] = min(1.0, float(similarities[row, place]))
    return sorted((Copy(*pair, it) for pair, it in pairs.items()), key=lambda it: (-it.similarity, it.row, it.other))


def judge_labels(features: np.ndarray, labels: np.ndarray, copies: list[Copy]) -> Verdicts:
    """Predicts each image's class with a linear probe that was fitted to the other folds."""
    folds = _folds(labels, copies)
    verdicts = Verdicts(labels.copy(), np.full(len(labels), np.nan))
    standardised = features - features.mean(axis=0)
    standardised /= max(standardised.std(), 1e-12)
    for fold in range(_FOLDS):
        seen = np.random.default_rng(fold).permutation(np.flatnonzero(folds != fold))[:_MOST_TO_FIT]
        if len(np.unique(labels[seen])) < 2:
            continue
        probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=100)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            probe.fit(standardised[seen], labels[seen])
        unseen = np.flatnonzero((folds == fold) & np.isin(labels, probe.classes_))
        for start in range(0, len(unseen), _BLOCK):
            rows = unseen[start : start + _BLOCK]
            probabilities = probe.predict_proba(standardised[rows]).astype(np.float64)
            verdicts.suggested[rows] = probe.classes_[probabilities.argmax(axis=1)]
            is_label = probe.classes_ == labels[rows, None]
            rival = np.where(is_label, 0, probabilities).max(axis=1)
            verdicts.confidence[rows] = rival / (rival + probabilities[is_label])
    return verdicts


def _folds(labels: np.ndarray, copies: list[Copy]) -> np.ndarray:
    """Spreads each class evenly over the folds. Copies share a fold, or one would vouch for the other's label."""
    pairs = np.array([(it.row, it.other) for it in copies], int).reshape(-1, 2).T
    _, groups = connected_components(coo_array((np.ones(len(copies)), pairs), (len(labels),) * 2), directed=False)
    _, firsts = np.unique(groups, return_index=True)
    order = np.lexsort((np.random.default_rng(0).random(len(firsts)), labels[firsts]))
    return (np.argsort(order) % _FOLDS)[groups]
