"""Reads the request types of the `openai` and `anthropic` packages, and makes values of them."""

import collections.abc
import types
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Union

from typing_extensions import NotRequired, Required, get_args, get_origin, get_type_hints, is_typeddict

LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Any
    is_required: bool


@cache
def fields(kind: Any) -> list[Field]:
    hints = get_type_hints(kind, include_extras=True)
    return [Field(name, hint, is_required(hint)) for name, hint in hints.items()]


def is_required(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        return is_required(get_args(hint)[0])
    return get_origin(hint) is Required


def members(kind: Any) -> list[Any]:
    """The types in a union, without None, and without what the SDK itself turns into another member."""
    origin = get_origin(kind)
    if origin in (Required, NotRequired, Annotated):
        return members(get_args(kind)[0])
    if origin in (Union, types.UnionType):
        return [member for inner in get_args(kind) for member in members(inner)]
    is_plain = kind in (str, int, float, bool, object) or is_typeddict(kind)
    return [kind] if is_plain or origin in (Literal, dict) or is_list(kind) else []


def is_list(kind: Any) -> bool:
    origin = get_origin(kind)
    return origin in LISTS or getattr(origin, "__name__", "") == "SequenceNotStr"


def choices(kind: Any) -> list[Any]:
    """Every value of a type that has only a few."""
    if kind is bool:
        return [True, False]
    return list(get_args(kind)) if get_origin(kind) is Literal else []


def tag(kind: Any) -> str:
    """What tells an object from the others of its union."""
    for name in ("type", "role"):
        for field in fields(kind):
            values = choices(members(field.kind)[0]) if field.name == name else []
            if values and values != ["message"]:
                return "/".join(values[:1] if name == "type" else values)
    return ""


def sample(kind: Any, nth: int = 0) -> Any:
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
