"""Matches each class of a data set to one of a model's outputs. Raises an error where a match would be a guess."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hvdtrain.datasets.imagenet import (
    IMAGENET_CLASSES,
    imagenet_subsets,
    imagenet_synsets,
    plain_spelling,
    possible_numbers,
)
from hvdtrain.errors import InputError

_Outputs = list[int | None]  # the model's class for each data set class, or None where no match has been found


class UnmatchedClasses(InputError):
    """The classes cannot be matched. The message gives only the cause, and the caller adds the data's location."""


@dataclass(frozen=True)
class LabelMap:
    outputs: np.ndarray  # the model's class for each data set class
    basis: str | None = None  # how the classes were matched, or None if simply by name
    subset: str | None = None  # the name of a test set that is scored over its own classes only
    competing: np.ndarray | None = None  # the model's outputs for the classes of `subset`, in ascending order


def match_classes(of_data: Sequence[str], of_model: Sequence[str]) -> LabelMap:
    if tuple(of_data) == tuple(of_model):
        return LabelMap(np.arange(len(of_data), dtype=np.int32))
    data_numbers = _as_numbers(of_data)
    model_numbers = _as_numbers(of_model)
    by_name = _by_name(of_data, of_model)
    if None not in by_name:
        return LabelMap(np.array(by_name, np.int32))
    if data_numbers and model_numbers:
        raise _unknown_classes(of_data, of_model, by_name)
    if _is_imagenet(of_data) or _is_imagenet(of_model):
        if _counts_to(data_numbers, IMAGENET_CLASSES) and len(of_model) == IMAGENET_CLASSES:
            basis = "its classes are taken for ImageNet's numbers, 0 to 999"
            return _through_imagenet(of_data, of_model, by_name, basis)
        if _counts_to(model_numbers, IMAGENET_CLASSES):
            return _through_imagenet(of_data, of_model, by_name, "the model's classes are taken for ImageNet's numbers")
        if not (data_numbers or model_numbers):
            basis = "its classes are matched to the model's through ImageNet's"
            return _through_imagenet(of_data, of_model, by_name, basis)
    if data_numbers or model_numbers:
        return _by_position(of_data, of_model)
    raise _unknown_classes(of_data, of_model, by_name)


def shared_classes(of_data: Sequence[str], of_model: Sequence[str]) -> dict[int, int]:
    """Returns the model's class for each class of the data that it has too. Bare numbers name no class."""
    if _as_numbers(of_data) or _as_numbers(of_model):
        return {}
    outputs = _by_name(of_data, of_model)
    if _is_imagenet(of_data) and _is_imagenet(of_model):
        outputs = _filled(outputs, _places(_imagenet_numbers(of_data), _imagenet_numbers(of_model)))
    return {label: output for label, output in enumerate(outputs) if output is not None}


def match_for_scoring(of_data: Sequence[str], of_model: Sequence[str], labels: np.ndarray) -> LabelMap:
    """Matches classes like `match_classes`, and also recognises the ImageNet-R and ImageNet-A test sets.

    Such a test set is recognised by the classes that it lists or, if it lists all 1,000, by the classes that have
    images.
    """
    matched = match_classes(of_data, of_model)
    numbers = _imagenet_numbers(of_data)
    for used in list(range(len(of_data))), np.unique(labels).tolist():
        for subset, own in imagenet_subsets().items():
            if len(of_model) > len(own) and {numbers[label] for label in used} == own:
                return replace(matched, subset=subset, competing=np.unique(matched.outputs[used]))
    return matched


def _by_name(of_data: Sequence[str], of_model: Sequence[str]) -> _Outputs:
    """Matches exact names first, and then those that differ only in spelling or in leading zeros."""
    by_spelling = _places(_as_numbers(of_data) or _spellings(of_data), _as_numbers(of_model) or _spellings(of_model))
    return _filled(_places(of_data, of_model), by_spelling)


def _through_imagenet(of_data: Sequence[str], of_model: Sequence[str], by_name: _Outputs, basis: str) -> LabelMap:
    outputs = _filled(_places(_imagenet_numbers(of_data), _imagenet_numbers(of_model)), by_name)
    if None not in outputs:
        return LabelMap(np.array(outputs, np.int32), basis)
    # Blame an ambiguous name only if an unmatched class could have one of that name's meanings.
    pairs = zip(outputs, _meanings(of_data), strict=True)
    wanted = {number for output, numbers in pairs if output is None for number in numbers}
    for owner, names in (("its", of_data), ("the model's", of_model)):
        for name, numbers in zip(names, possible_numbers(names), strict=True):
            if len(numbers) > 1 and wanted.intersection(numbers):
                synsets = " or ".join(imagenet_synsets()[number] for number in numbers)
                raise UnmatchedClasses(
                    f"{owner} class {name!r} could be ImageNet's {synsets}. Name such classes by their WordNet IDs."
                )
    raise _unknown_classes(of_data, of_model, outputs)


def _by_position(of_data: Sequence[str], of_model: Sequence[str]) -> LabelMap:
    """Matches classes by position, when either the data or the model has only numbers as class names.

    The numbers must be exactly the indices of the other side's list of classes.
    """
    data_numbers = _as_numbers(of_data)
    model_numbers = _as_numbers(of_model)
    count = len(of_model if data_numbers else of_data)
    numbers = data_numbers or model_numbers
    if not _counts_to(numbers, count):
        numbered, named = ("its", "the model's") if data_numbers else ("the model's", "its")
        raise UnmatchedClasses(
            f"{numbered} {len(numbers)} classes are only numbered, from {min(numbers)} to {max(numbers)}, and "
            f"{named} {count} are named like {(of_model if data_numbers else of_data)[0]!r}. Numbers are matched "
            f"only if they are all of 0 to {count - 1}. Name the data's classes as the model does."
        )
    outputs = _places(data_numbers or range(count), model_numbers or range(count))
    example = f"{of_data[-1]!r} is the model's {of_model[outputs[-1] or 0]!r}"
    return LabelMap(np.array(outputs, np.int32), f"classes are matched by number, so that its {example}")


def _unknown_classes(of_data: Sequence[str], of_model: Sequence[str], outputs: _Outputs) -> UnmatchedClasses:
    unknown = [name for name, output in zip(of_data, outputs, strict=True) if output is None]
    return UnmatchedClasses(
        f"{len(unknown)} of its {len(of_data)} classes, such as {unknown[0]!r}, have no single match among the "
        f"model's {len(of_model)}, which are named like {of_model[0]!r}."
    )


def _places(wanted: Sequence[Hashable], offered: Sequence[Hashable]) -> _Outputs:
    """Returns the index in `offered` of each item of `wanted`, or None if the item has no single match.

    A name that occurs more than once on either side gets None, because its occurrences may be different classes.
    """
    places = {key: place for place, key in enumerate(offered) if key is not None}
    times_wanted = Counter(wanted)
    times_offered = Counter(offered)
    return [places.get(key) if times_wanted[key] == times_offered[key] == 1 else None for key in wanted]


def _filled(outputs: _Outputs, others: _Outputs) -> _Outputs:
    """Returns `outputs` with its gaps filled from `others`, without assigning any model output to two classes."""
    taken = set(outputs)
    return [other if own is None and other not in taken else own for own, other in zip(outputs, others, strict=True)]


def _meanings(names: Sequence[str]) -> list[list[int]]:
    numbers = _as_numbers(names)
    return [[number] for number in numbers] if _counts_to(numbers, IMAGENET_CLASSES) else possible_numbers(names)


def _spellings(names: Sequence[str]) -> list[str]:
    return [plain_spelling(name) for name in names]


def _as_numbers(names: Sequence[str]) -> list[int]:
    """Returns the names as integers, or an empty list unless all of them are numbers."""
    return [int(name) for name in names] if all(name.isdecimal() and len(name) < 20 for name in names) else []


def _counts_to(numbers: Sequence[int], count: int) -> bool:
    return sorted(numbers) == list(range(count))


def _is_imagenet(names: Sequence[str]) -> bool:
    """Returns whether most of the names are ImageNet classes.

    A majority is enough, so that a few unknown names do not make an ImageNet list look like another data set's.
    """
    return 2 * sum(map(bool, possible_numbers(names))) > len(names)


def _imagenet_numbers(names: Sequence[str]) -> Sequence[int | None]:
    if _counts_to(numbers := _as_numbers(names), IMAGENET_CLASSES):
        return numbers
    return [meanings[0] if len(meanings) == 1 else None for meanings in possible_numbers(names)]
