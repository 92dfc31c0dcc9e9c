"""Options are frozen dataclasses that hold the defaults and validate themselves.

The comment on each field is what `--help` prints for its key.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic

from ivector_torch.core.errors import InputError

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout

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


def validate(schema: type[T], keys: Mapping[str, Any]) -> T:
    """An instance of the option set, or an error that names each wrong key."""
    try:
        return schema(**keys)
    except pydantic.ValidationError as error:
        raise InputError("\n".join(map(_describe, error.errors()))) from None


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "unexpected_keyword_argument":
        return f"{key}: there is no such key; --help lists them"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    return f"{key}={problem['input']}: {problem['msg'].replace('Input should', 'must')}"


def as_tuple(value: tuple[str, ...] | str) -> tuple[str, ...]:
    """Of a key that takes one value or a list."""
    return (value,) if isinstance(value, str) else value
