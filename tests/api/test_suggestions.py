"""An unknown key's suggestion is a key that the same place takes."""

import pytest

from tests.support.server import problem
from whyphi.schemas.errors import InvalidInput
from whyphi.schemas.specs import ModelSpec
from whyphi.schemas.validation import validate


@pytest.mark.parametrize(
    ("path", "detail"),
    [
        ("/jobs?version=1", "version: Unknown key."),
        ("/jobs?state=queued", "state: Unknown key. Did you mean 'status'?"),
        ("/explanations?tags=a:b", "tags: Unknown key. Did you mean 'tag'?"),
    ],
)
def test_in_a_query(any_server, path, detail):
    assert problem(any_server.http.get(path), 422)["detail"] == detail


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"background": {"description": "x", "groups": {}}}, "Unknown key."),
        ({"decision": {"changeable": {"cutoff": {"stp": 1}}}}, "Unknown key. Did you mean 'step'?"),
        ({"decision": {"changeable": {"debt": {"cutoff": 1}}}}, "Unknown key."),
    ],
)
def test_within_a_body(given, message):
    with pytest.raises(InvalidInput) as caught:
        validate(ModelSpec, {"name": "m", "background": {"description": "x"}, **given})
    assert [error.message for error in caught.value.errors] == [message]
