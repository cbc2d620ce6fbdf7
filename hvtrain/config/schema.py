"""The base of every settings class: lenient about spelling a number, strict about its type."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)

from hvtrain.errors import InputError

Mounts = Mapping[str, str]


def remap(location: str, mounts: Mounts) -> str:
    """Replace the longest mounted prefix of a path."""
    path = PurePosixPath(location)
    for prefix in sorted(mounts, key=len, reverse=True):
        if path.is_relative_to(prefix):
            return str(Path(mounts[prefix]).expanduser() / path.relative_to(prefix))
    if location.startswith("~/"):
        return str(Path(location).expanduser())
    return location


def _locate(value: str, info: ValidationInfo) -> str:
    if "\0" in value:
        raise ValueError("a path cannot hold a NUL character")
    # VCR joins two folders with a semicolon.
    return ";".join(part and remap(part, info.context or {}) for part in value.split(";"))


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _positive_or_off(value: float) -> float:
    if value <= 0 and value != -1:
        raise ValueError("it must be positive, or -1 for no clipping")
    return value


Location = Annotated[str, AfterValidator(_locate)]
Integer = Annotated[int, BeforeValidator(_refuse_boolean), Field(le=2**31 - 1)]
Real = Annotated[float, BeforeValidator(_refuse_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Probability = Annotated[Real, Field(ge=0, le=1)]
Beta = Annotated[Real, Field(ge=0, lt=1)]
GradNorm = Annotated[Real, AfterValidator(_positive_or_off)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def parse(
        cls,
        values: Mapping[str, Any],
        origin: object,
        flags: Collection[str] = (),
        mounts: Mounts | None = None,
    ) -> Self:
        """`origin` names the file in messages; the keys in `flags` came from the command line."""
        try:
            return cls.model_validate(values, context=mounts)
        except ValidationError as error:
            problems = [_describe(problem, origin, flags) for problem in error.errors()[:10]]
            raise InputError("\n".join(problems)) from None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


def require_apex(key: str, name: str) -> None:
    """For a validator, so that the lack is found before any data is opened."""
    from hvtrain.amp.fused import fused_class  # here, because it imports torch

    try:
        fused_class(name)
    except InputError as error:
        raise ValueError(f"{key} is set, and {error} Or remove {key}") from None


def nearest_key(key: str, known: Collection[str], cutoff: float = 0.8) -> str | None:
    close = get_close_matches(key.strip().lower().replace("-", "_"), list(known), 1, cutoff)
    if not close:
        return None
    return close[0]


def _describe(problem: Mapping[str, Any], origin: object, flags: Collection[str]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{origin}: {message}."
    key = ".".join(map(str, problem["loc"]))
    where = f"--{key}" if problem["loc"][0] in flags else f"{origin}: {key}"
    if problem["type"] == "missing":
        return f"{where} is missing. Add it."
    if problem["type"] == "extra_forbidden":
        return f"{where} is not a known key. Correct it or remove it."
    return f"{where} is {problem['input']!r:.80}: {message[0].lower()}{message[1:]}."
