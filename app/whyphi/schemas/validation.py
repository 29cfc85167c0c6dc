"""Turns pydantic's complaints into one error that names each field."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from whyphi.schemas.base import Request
from whyphi.schemas.errors import FieldError, InvalidInput, did_you_mean

Schema = TypeVar("Schema", bound=BaseModel)

_MOST_ERRORS = 20


def validate(schema: type[Schema], given: object) -> Schema:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        complaints = error.errors(include_url=False, include_input=False)
        raise invalid_request(complaints, schema.model_fields) from None


def invalid_request(
    complaints: Iterable[Mapping[str, Any]], top_level_keys: Iterable[str] = ()
) -> InvalidInput:
    messages: dict[str, str] = {}
    for complaint in complaints:
        path = [str(part)[:100] for part in complaint["loc"]]
        if complaint["type"] == "extra_forbidden":
            known = top_level_keys if len(path) == 1 and top_level_keys else _request_keys(Request)
            message = f"Unknown key.{did_you_mean(path[-1], known)}"
            path[:-1] = _without_union_members(path[:-1])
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


def _request_keys(schema: type[BaseModel]) -> set[str]:
    return set(schema.model_fields).union(*map(_request_keys, schema.__subclasses__()))
