import time
import uuid

from tests.support.examples import APPLICANT
from tests.support.server import ok, problem


def ids(server, **query):
    found = []
    while True:
        page = ok(server.http.get("/explanations", params=query))
        found += [record["id"] for record in page["items"]]
        if page["next_cursor"] is None:
            return found
        query["cursor"] = page["next_cursor"]


def test_search_by_subject_model_and_time_with_cursors(server):
    subject = f"{uuid.uuid4()}/ü '%"
    answers = []
    for model in ("credit", "coded", "credit", "credit", "coded"):
        answers.insert(0, server.explain(model, APPLICANT, subject_id=subject))
        time.sleep(0.002)
    newest_first = [answer["id"] for answer in answers]
    for limit in (1, 2, 5, 50):
        assert ids(server, subject_id=subject, limit=limit) == newest_first
    assert ids(server, subject_id=subject, model="coded") == newest_first[::3]
    period = {"since": answers[3]["created_at"], "until": answers[1]["created_at"]}
    assert ids(server, **period) == ids(server, subject_id=subject, **period) == newest_first[2:4]
    assert ids(server, model="credit", since=answers[4]["created_at"], limit=2) == [
        answer["id"] for answer in answers if answer["model"]["name"] == "credit"
    ]
    assert ids(server, subject_id=subject, since="0001-01-01T00:00:00+14:00") == newest_first
    assert ids(server, subject_id=subject[:-1]) == []


def test_a_decision_lists_what_was_issued_before_what_was_derived(server):
    decision = str(uuid.uuid4())
    issued = server.explain("credit", APPLICANT, decision_id=decision, subject_id="someone")
    again = server.explain("credit", APPLICANT, explainer="exact", derived_from=issued["id"])
    assert (issued["derived_from"], again["derived_from"]) == (None, issued["id"])
    assert (again["decision_id"], again["subject_id"]) == (decision, "someone")
    assert ids(server, decision_id=decision, limit=1) == [issued["id"], again["id"]]


def test_a_misspelt_filter_is_refused_rather_than_ignored(any_server):
    refused = problem(any_server.http.get("/explanations", params={"decison_id": "1"}), 422)
    assert "'decision_id'" in refused["detail"]
    problem(any_server.http.get("/explanations", params={"cursor": "x"}), 422)
