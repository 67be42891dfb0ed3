"""The field types and checks with which the model families validate a config.json."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from rorqual.errors import CheckpointError, ConfigError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
NumLayers = Annotated[int, msgspec.Meta(ge=1, le=1024)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

T = TypeVar("T")


def parse_config(raw_config: Mapping[str, Any], config_class: type[T]) -> T:
    """Converts a JSON object into a msgspec struct, and raises CheckpointError if it does not fit.

    A null counts as an absent key. A whole float counts as an integer, since some tools save every number as a float.
    """
    values = {}
    for key, value in raw_config.items():
        if isinstance(value, float) and value.is_integer():
            values[key] = int(value)
        elif value is not None:
            values[key] = value

    try:
        return msgspec.convert(values, config_class, strict=False)
    except msgspec.ValidationError as error:
        # msgspec wraps the errors that `__post_init__` raises.
        if isinstance(error.__cause__, CheckpointError):
            raise error.__cause__ from None
        raise CheckpointError(f"config.json is invalid: {error}") from None


def require(condition: object, reason: str) -> None:
    """Refuses the config.json for the given reason, unless the condition holds."""
    if not condition:
        raise CheckpointError(f"config.json is not supported: {reason}")


def require_divisible(divisor_name: str, divisor: int, **sizes: int) -> None:
    """Raises ConfigError unless `divisor` divides each of the sizes, whose keywords are their keys in config.json."""
    for key, size in sizes.items():
        if size % divisor:
            raise ConfigError(f"{divisor_name} is {divisor}, which does not divide the model's {key} of {size}")
