"""Checks JSON against an SDK's request types. Unlike pydantic, it refuses keys that a type does not name."""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def problems(value: object, kind: Any, path: str = "body") -> Iterator[str]:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if hasattr(kind, "__value__"):
        yield from problems(value, kind.__value__, path)
    elif origin in (Required, NotRequired, Annotated):
        yield from problems(value, arguments[0], path)
    elif origin in (Union, UnionType):
        # Of the members that do not fit, the nearest gives the most useful message.
        found = [list(problems(value, member, path)) for member in arguments]
        if all(found):
            yield from min(found, key=len)
    elif origin is Literal:
        if value not in arguments:
            yield f"{path}: {value!r} is not one of {arguments}"
    elif is_typeddict(kind) and isinstance(value, dict):
        yield from _fields(value, get_type_hints(kind, include_extras=True), path)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        for key, item in value.items():
            yield from problems(item, arguments[1], f"{path}.{key}")
    elif len(arguments) == 1 and isinstance(value, list):
        for index, item in enumerate(value):
            yield from problems(item, arguments[0], f"{path}[{index}]")
    elif not _is_scalar(value, kind):
        yield f"{path}: {type(value).__name__} is not {kind}"


def _fields(value: dict[str, object], fields: dict[str, Any], path: str) -> Iterator[str]:
    for name, kind in fields.items():
        if name in value:
            yield from problems(value[name], kind, f"{path}.{name}")
        elif get_origin(kind) is Required:
            yield f"{path}: `{name}` is missing"
    yield from (f"{path}: `{name}` is unknown" for name in value.keys() - fields.keys())


def _is_scalar(value: object, kind: object) -> bool:
    if kind in (object, Any) or (kind is float and type(value) is int):
        return True
    return kind in (str, int, float, bool, NoneType) and type(value) is kind
