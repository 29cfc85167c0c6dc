import json

from tests.support.console import fresh
from tests.support.examples import APPLICANT, credit, register


def test_plans_are_put_in_words(run, any_server):
    name = fresh("loans")
    register(any_server, name, credit(), decision={"adverse_class": "bad", "cutoff": 0.55})
    rules = '{"debt": {"direction": "down", "step": 50}}'
    said = run("recourse", name, json.dumps(APPLICANT), "--changeable", rules).out
    assert "instead of 14,000.5" in said
    assert "neither advice nor a promise" in said

    explained = any_server.explain(name, APPLICANT)["id"]
    answer = json.loads(run("recourse", explained, "--change", "debt", "--json").out)
    assert answer["plans"][0]["changes"]["debt"]["from"] == 14000.5
    assert "Replay: match" in run("show", answer["id"], "--replay").out
    assert "No feature may change" in run("recourse", explained, status=2).err
