"""The base classes and small types that the other schemas share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, StringConstraints

Label = str | bool | int | float
"""A category or a class, as the model's author wrote it."""

Cell = Label | None
"""One value of a row. `None` is a missing value."""

Structure = Literal["known", "observed"]
Scale = Literal["raw", "probability", "response", "path_length"]

Method = Literal[
    "tree", "linear", "exact", "quadrature", "kernel", "permutation", "sampling", "deep", "gradient"
]

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]
"""The name of a model, an alias, a background or a key. Safe in a URL path."""


def _refuse_nul(text: str) -> str:
    if "\x00" in text:
        raise ValueError("text can't contain a NUL character")
    return text


Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=2000),
    AfterValidator(_refuse_nul),
]
"""A line or paragraph written by a user."""


def number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


AS_TEXT = BeforeValidator(number_as_text, json_schema_input_type=str | int)
"""Lets a whole number stand for its digits."""


class Request(BaseModel):
    """What a caller sends. An unknown key is refused, since it is usually a misspelt known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Response(BaseModel):
    """What the service answers. Unknown keys are ignored, so a client outlives new fields."""

    model_config = ConfigDict(frozen=True)


class Notice(Response):
    """A warning: the answer stands, but its reader should know this."""

    code: str
    message: str
