"""The form in which every layout's reader returns a data set: labelled images, grouped by split."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hvdtrain.datasets.files import File
from hvdtrain.datasets.label_sets import Combinations
from hvdtrain.datasets.labels import MAX_CLASSES, numbered_classes
from hvdtrain.datasets.left_out import LeftOut
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.sources.class_names import merged_spellings, unify_spellings
from hvdtrain.datasets.sources.readings import Reading
from hvdtrain.errors import InputError


class Sample(NamedTuple):
    name: str
    label: int  # counted from 0
    file: File


@dataclass(frozen=True)
class Source:
    reason: str  # the evidence by which the layout was recognised
    class_names: Sequence[str]
    splits: dict[str, list[Sample]]
    notes: list[str] = field(default_factory=list)  # warnings about anything that looks wrong
    layout: str = ""
    label_base: int | None = None  # None if classes are given by name and not by number
    # A reader lists only the rows and columns that it leaves out. The `accounting` module finds unused files.
    left_out: list[LeftOut] = field(default_factory=list)
    consulted: list[File] = field(default_factory=list)  # the files that supplied labels, splits or names
    reading: Reading = ()  # the command-line arguments that explicitly ask for this same result
    label_sets: Combinations | None = None  # in multi-label data, a sample's label is an index into this list

    def classes_of(self, sample: Sample) -> Sequence[int]:
        return (sample.label,) if self.label_sets is None else self.label_sets[sample.label]

    def having_read(self, *files: File | None) -> "Source":
        return replace(self, consulted=[*self.consulted, *filter(None, files)])


def from_class_names(
    reason: str, splits: Mapping[str, Sequence[tuple[str, str, File]]], class_names: Iterable[str]
) -> Source:
    """Builds a source from (name, class name, file) samples. A label is an index into the sorted class names."""
    listed = set(class_names)
    used = [Counter(class_name for _, class_name, _ in splits[split]) for split in sorted(splits)]
    for split, counts in zip(sorted(splits), used, strict=True):
        if counts.keys() - listed:
            _, class_name, file = next(sample for sample in splits[split] if sample[1] not in listed)
            raise InputError(
                f"{file}: its class {class_name} is not among this set's {len(listed):,} classes "
                f"({some_of(listed, 3)}). Are the images and the label files of the same set?"
            )
    unified = unify_spellings([*used, Counter(listed)])
    labels = {name: label for label, name in enumerate(sorted(set(unified.values())))}
    samples = {
        split: [Sample(name, labels[unified[class_name]], file) for name, class_name, file in named]
        for split, named in splits.items()
    }
    merged = merged_spellings(unified)
    notes = [f"names that differ only in how they were typed are one class: {some_of(merged, 3)}."] if merged else []
    return Source(reason, list(labels), samples, notes)


def from_numbers(
    reason: str, splits: Mapping[str, list[Sample]], class_names: Sequence[str] = (), label_base: int | None = None
) -> Source:
    """Builds a source from samples with numeric labels. A negative label marks an image that has no label."""
    base = label_base or 0
    limit = len(class_names) or MAX_CLASSES
    labelled: dict[str, list[Sample]] = {}
    left_out = []
    seen = []
    for split, samples in splits.items():
        labelled[split] = [sample._replace(label=sample.label - base) for sample in samples if sample.label >= 0]
        if unlabelled := [sample.file for sample in samples if sample.label < 0]:
            left_out.append(LeftOut(split, len(unlabelled), "the label is -1, which means none"))
            seen += unlabelled
        for sample in labelled[split]:
            if not 0 <= sample.label < limit:
                raise InputError(
                    f"{sample.file}: its label {sample.label + base} is outside {base} to {limit - 1 + base}. "
                    "Correct it, or give --label_base if labels start elsewhere."
                )
    highest = max((sample.label for samples in labelled.values() for sample in samples), default=-1)
    names = class_names or numbered_classes(highest + 1)
    return Source(reason, names, labelled, label_base=base, left_out=left_out, consulted=seen)
