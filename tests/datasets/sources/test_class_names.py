"""Which spellings are one class."""

from collections import Counter

from hvdtrain.datasets.sources.class_names import unify_spellings


def test_slips_of_typing_join_the_commonest_spelling():
    names = Counter({"cat": 5, "Cat": 1, "cat.": 1, "\uff43\uff41\uff54": 1})
    assert set(unify_spellings([names]).values()) == {"cat"}


def test_names_that_punctuation_or_one_letter_tells_apart_stay_apart():
    names = ["a", "A", "a.", ".", "1", "1.", "x2", "x\u00b2", "cat", "cat?"]
    assert list(unify_spellings([Counter(names)]).values()) == sorted(names)
