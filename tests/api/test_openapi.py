import json
import re
from pathlib import Path

import pytest

from whyphi.api.app import create_app
from whyphi.api.examples import EXAMPLES
from whyphi.api.openapi import as_text

COMMITTED = Path(__file__).parents[2] / "openapi" / "openapi.json"


def test_the_committed_document_is_current():
    assert json.loads(COMMITTED.read_text()) == json.loads(as_text(create_app())), "make openapi"


def test_every_reference_resolves():
    text = COMMITTED.read_text()
    components = json.loads(text)["components"]
    references = set(re.findall(r'"\$ref": "#/components/(\w+)/([^"]+)"', text))
    assert len(references) > 30
    assert [name for section, name in references if name not in components[section]] == []


@pytest.mark.parametrize("schema", EXAMPLES)
def test_each_example_is_valid(schema):
    assert schema.model_validate(EXAMPLES[schema]).model_fields_set == set(EXAMPLES[schema])
