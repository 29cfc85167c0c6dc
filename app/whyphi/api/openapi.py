"""The OpenAPI document. `make openapi` writes it to openapi/openapi.json."""

import json
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from whyphi.api.examples import EXAMPLES
from whyphi.api.problems import PROBLEM_JSON
from whyphi.schemas.errors import Problem

BINARY = {"type": "string", "format": "binary"}

_ERRORS = {
    "401": "No key, or an unknown one",
    "403": "The key's role or models don't allow this",
    "404": "Something that was named does not exist",
    "409": "A conflict with what is stored or expected",
    "413": "Past a limit of size or cost",
    "422": "Bad input; `errors` names each field",
    "429": "Overloaded; see `Retry-After`",
    "502": "A remote model failed",
    "503": "The store or a stored model is unavailable",
    "504": "A remote model timed out",
}

# Routes read their own bodies, so FastAPI does not know these.
_referenced: dict[type[BaseModel], None] = {Problem: None}


def reference(schema: type[BaseModel]) -> dict[str, str]:
    _referenced[schema] = None
    return {"$ref": f"#/components/schemas/{schema.__name__}"}


def json_request(schema: type[BaseModel], **other_content: Any) -> dict[str, Any]:
    """A route's `requestBody`."""
    content = {"application/json": {"schema": reference(schema)}, **other_content}
    return {"required": True, "content": content}


def multipart_request(spec: type[BaseModel], *optional_files: str) -> dict[str, Any]:
    parts = {"spec": reference(spec), **dict.fromkeys(("background", *optional_files), BINARY)}
    schema = {"type": "object", "properties": parts, "required": ["spec", "background"]}
    encoding = {"spec": {"contentType": "application/json"}}
    return {
        "required": True,
        "content": {"multipart/form-data": {"schema": schema, "encoding": encoding}},
    }


def build_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title,
        version=app.version,
        description=app.description,
        routes=app.routes,
        separate_input_output_schemas=False,
    )
    _, read_by_routes = models_json_schema(
        [(schema, "validation") for schema in _referenced],
        ref_template="#/components/schemas/{model}",
    )
    schemas = read_by_routes["$defs"] | document["components"]["schemas"]
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for schema in schemas.values():
        _describe_defaults(schema)
    for schema, example in EXAMPLES.items():
        schemas[schema.__name__]["examples"] = [example]
    problem = {PROBLEM_JSON: {"schema": reference(Problem)}}
    document["components"] = {
        "schemas": dict(sorted(schemas.items())),
        "responses": {
            status: {"description": text, "content": problem} for status, text in _ERRORS.items()
        },
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{"key": []}]
    for path in document["paths"].values():
        for operation in path.values():
            for status in _ERRORS if "x-roles" in operation else ["503"]:
                operation["responses"][status] = {"$ref": f"#/components/responses/{status}"}
    return document


def _describe_defaults(schema: dict[str, Any]) -> None:
    """Put each default in words, since generators make a field that has a `default` required."""
    for field in schema.get("properties", {}).values():
        if (default := field.pop("default", None)) not in (None, [], {}):
            sentence = f"By default, `{json.dumps(default)}`."
            field["description"] = f"{field.get('description', '')} {sentence}".strip()


def as_text(app: FastAPI) -> str:
    return json.dumps(app.openapi(), indent=1, ensure_ascii=False) + "\n"
