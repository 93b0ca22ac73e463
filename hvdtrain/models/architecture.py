"""The base class for a family of models. A subclass's fields are the table's `model_options`."""

from abc import abstractmethod
from typing import Self

import keras
from pydantic import ValidationError

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.models.spec import ModelSpec
from hvdtrain.strategy.table import Section


class Architecture(Section):
    @abstractmethod
    def build(self, spec: ModelSpec) -> keras.Model: ...

    @property
    def smallest_side(self) -> int:
        """The smallest image height or width that the model accepts."""
        return 1

    def __call__(self, spec: ModelSpec) -> keras.Model:
        return self.for_spec(spec).build(spec)

    def for_spec(self, spec: ModelSpec) -> Self:
        options = spec.options
        known = type(self).model_fields
        place = f"model {spec.name}: model_options"
        for key in sorted(options.keys() - known.keys()):
            raise InputError(f"{place}: unknown key {key!r}.{did_you_mean(key, known)} It takes {', '.join(known)}.")
        try:
            return self.model_validate(self.model_dump() | options)
        except ValidationError as error:
            problem = error.errors()[0]
            what = f"{problem['loc'][0]} is {problem['input']!r:.80}, but " if problem["loc"] else ""
            cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InputError(f"{place}: {what}{cause}.") from None
