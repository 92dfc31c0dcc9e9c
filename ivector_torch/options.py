"""Options are frozen dataclasses that hold the defaults and validate themselves."""

from typing import Annotated, TypeVar, dataclass_transform

import pydantic

T = TypeVar("T")

Count = Annotated[int, pydantic.Field(ge=1)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
Probability = Annotated[float, pydantic.Field(gt=0, lt=1)]

_RULES = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def option_set(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that refuses unknown keys, wrong types and values out of range."""
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=_RULES)  # type: ignore[return-value]
