"""Reads the request types of the `openai` and `anthropic` packages, and makes values of them."""

import collections.abc
import types
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Required, TypeAlias, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

Hint: TypeAlias = Any
Json: TypeAlias = Any

LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Hint
    is_required: bool


def origin_of(kind: Hint) -> object:
    return get_origin(kind)


@cache
def fields(kind: Hint) -> list[Field]:
    hints = get_type_hints(kind, include_extras=True)
    return [Field(name, hint, is_required(hint)) for name, hint in hints.items()]


def is_required(hint: Hint) -> bool:
    if origin_of(hint) is Annotated:
        return is_required(get_args(hint)[0])
    return origin_of(hint) is Required


def members(kind: Hint) -> list[Any]:
    """The types in a union, without None, and without what the SDK itself turns into another member."""
    origin = origin_of(kind)
    if origin in (Required, NotRequired, Annotated):
        return members(get_args(kind)[0])
    if origin in (Union, types.UnionType):
        return [member for inner in get_args(kind) for member in members(inner)]
    is_plain = kind in (str, int, float, bool, object) or is_typeddict(kind)
    return [kind] if is_plain or origin in (Literal, dict) or is_list(kind) else []


def is_list(kind: Hint) -> bool:
    origin = origin_of(kind)
    return origin in LISTS or getattr(origin, "__name__", "") == "SequenceNotStr"


def choices(kind: Hint) -> list[Any]:
    """Every value of a type that has only a few."""
    if kind is bool:
        return [True, False]
    return list(get_args(kind)) if origin_of(kind) is Literal else []


def tag(kind: Hint) -> str:
    """What tells an object from the others of its union."""
    for name in ("type", "role"):
        for field in fields(kind):
            values = choices(members(field.kind)[0]) if field.name == name else []
            if values and values != ["message"]:
                return "/".join(values[:1] if name == "type" else values)
    return ""


def sample(kind: Hint, nth: int = 0) -> Json:
    """A value with only what is required. Another `nth` gives another text or number."""
    kind = members(kind)[0]
    if is_typeddict(kind):
        return {f.name: sample(f.kind) for f in fields(kind) if f.is_required or is_tag(f)}
    if is_list(kind):
        return [sample(get_args(kind)[0], nth)]
    if choices(kind):
        return choices(kind)[0]
    if kind in (int, float):
        return 2 + nth
    word = ("quince", "medlar")[nth]
    return word if kind is str else {"description": word}


def is_tag(field: Field) -> bool:
    return field.name == "type" and len(choices(members(field.kind)[0])) == 1
