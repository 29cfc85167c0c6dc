"""Turns pydantic's complaints into one error that names each field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from whyphi.schemas.errors import FieldError, InvalidInput, did_you_mean

Schema = TypeVar("Schema", bound=BaseModel)

_MOST_ERRORS = 20


def validate(schema: type[Schema], given: object) -> Schema:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        complaints = error.errors(include_url=False, include_input=False)
        raise invalid_request(complaints, schema) from None


def invalid_request(complaints: Iterable[Mapping[str, Any]], schema: object = None) -> InvalidInput:
    """An unknown key gets a suggestion only from `schema`, which is what refused it."""
    messages: dict[str, str] = {}
    for complaint in complaints:
        path = [str(part)[:100] for part in complaint["loc"]]
        if complaint["type"] == "extra_forbidden":
            path[:-1] = _without_union_members(path[:-1])
            message = f"Unknown key.{did_you_mean(path[-1], _keys_at(schema, path[:-1]))}"
        else:
            message = complaint["msg"].removeprefix("Value error, ")
            message = message[:1].upper() + message[1:] + "."
            path = _without_union_members(path)
        messages.setdefault(".".join(path) or "body", message)
        if len(messages) == _MOST_ERRORS:
            break
    # An object that fails inside also fails as the union's other members; that says nothing.
    errors = [
        FieldError(field=field, message=message)
        for field, message in messages.items()
        if not any(other.startswith(f"{field}.") for other in messages)
    ]
    return InvalidInput(" ".join(f"{e.field}: {e.message}" for e in errors), errors=errors)


def _without_union_members(path: list[str]) -> list[str]:
    members = ("str", "int", "float", "bool", "constrained-str", "InlineBackground")
    return [
        part for part in path if part not in members and not part.startswith(("literal[", "func"))
    ]


def _keys_at(annotation: object, path: Sequence[str]) -> set[str]:
    """The keys that the object at `path`, within a value of this type, may have."""
    if get_origin(annotation) in (dict, list, tuple):
        path = path[1:]
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        types = {
            each.alias or key: each.annotation for key, each in annotation.model_fields.items()
        }
        return _keys_at(types.get(path[0]), path[1:]) if path else set(types)
    return {key for member in get_args(annotation) for key in _keys_at(member, path)}
