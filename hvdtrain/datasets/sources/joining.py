"""Joins splits that were read separately into one source, so that a class has the same label in both."""

from collections.abc import Sequence
from dataclasses import replace

from hvdtrain.datasets.labels import numbered_classes
from hvdtrain.datasets.paths import some_of
from hvdtrain.datasets.sources.class_names import class_key
from hvdtrain.datasets.sources.several_labels import gather_labels, one_label_each
from hvdtrain.datasets.sources.source import Sample, Source, from_class_names
from hvdtrain.errors import InputError


def join(first: Source, second: Source, place: str) -> Source:
    if first.label_sets is not None or second.label_sets is not None:
        images = {
            split: [(it.name, it.file) for it in group] for split, group in (first.splits | second.splits).items()
        }
        return gather_labels(join(one_label_each(first), one_label_each(second), place), images, place)
    if first.label_base is None and second.label_base is None:
        named = {
            split: [(sample.name, part.class_names[sample.label], sample.file) for sample in samples]
            for part in (first, second)
            for split, samples in part.splits.items()
        }
        joined = from_class_names("", named, [*first.class_names, *second.class_names])
    elif first.label_base is None:
        joined = _follow_numbers(second, first, place)
    else:
        joined = _follow_numbers(first, second, place)
    return replace(
        joined,
        reason="; ".join(dict.fromkeys([first.reason, second.reason])),
        layout=first.layout,
        notes=[*first.notes, *second.notes, *joined.notes],
        left_out=[*first.left_out, *second.left_out],
        consulted=[*first.consulted, *second.consulted],
        reading=(*first.reading, *second.reading) if first.reading and second.reading else (),
    )


def _follow_numbers(numbered: Source, other: Source, place: str) -> Source:
    """Joins two splits by keeping the numeric labels of `numbered` and mapping the classes of `other` onto them."""
    names = numbered.class_names
    if other.label_base is not None and (_are_bare(names) or _are_bare(other.class_names)):
        if other.label_base != numbered.label_base:
            raise InputError(f"{place}: one split's labels start at 0 and the other's at 1. Give --label_base.")
        names = max(names, other.class_names, key=lambda known: (not _are_bare(known), len(known)))
        labels = {label: label for label in range(len(names))}
    else:
        if _are_bare(names):
            names = numbered_classes(max(len(names), len(other.class_names)))
        positions = {class_key(name): label for label, name in enumerate(names)}
        keys = map(class_key, other.class_names)
        labels = {label: positions[key] for label, key in enumerate(keys) if key in positions}
        if list(names) == list(other.class_names):  # names may repeat, as ImageNet's two cranes do
            labels = {label: label for label in range(len(names))}
    if unknown := {s.label for samples in other.splits.values() for s in samples} - labels.keys():
        raise InputError(
            f"{place}: {some_of(numbered.splits)} numbers its classes ({some_of(names, 3)}), and nothing says which "
            f"of them {some_of(other.splits)}'s {some_of((other.class_names[label] for label in unknown), 3)} are. "
            "Put a classes.txt with the names in order beside the list, or list both splits: train.txt and val.txt."
        )
    relabelled = {
        split: [Sample(name, labels[label], file) for name, label, file in samples]
        for split, samples in other.splits.items()
    }
    return Source("", names, numbered.splits | relabelled, label_base=numbered.label_base)


def _are_bare(class_names: Sequence[str]) -> bool:
    return list(class_names) == numbered_classes(len(class_names))
