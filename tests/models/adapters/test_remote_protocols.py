"""What differs between model servers. `test_real_servers.py` checks the servers themselves."""

import json
import time
from email.utils import formatdate

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from tests.models.adapters.serving import assert_served, register
from tests.models.adapters.test_remote import FRAME, chances, predict, running, score, status
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import InvalidInput, ModelRefused, RemoteFailure
from whyphi.schemas.specs import RemoteSpec

server = pytest.fixture(running, name="server")
GAPPED = FRAME.assign(a=FRAME.a.where(FRAME.b < 0.5))


def filled_score(rows):
    return score(np.nan_to_num(np.array(rows, float), nan=7))


def by_name(frame):
    if not set(frame) >= set("abc"):
        raise ValueError("columns are missing")
    return score(frame[list("abc")]).tolist()


@pytest.mark.parametrize(
    "read",
    [lambda instances: pd.concat(map(pd.DataFrame, instances)), pd.DataFrame],
    ids=["columns", "records"],
)
def test_kserve_v1_gets_names_if_it_refuses_a_matrix(server, read):
    server.answer = lambda body: {"predictions": by_name(read(body["instances"]))}
    model = server.register()
    server.calls.clear()
    assert_served(model, FRAME, score)
    assert all(isinstance(body["instances"][0], dict) for _, _, body in server.calls)
    with pytest.raises(ModelRefused, match="columns are missing"):
        server.register(remote={"layout": "matrix"})


def test_oip_gets_names_and_is_asked_for_no_output_if_it_refuses_the_others(server):
    answer = server.answer

    def strict(body):
        if "outputs" in body:
            raise ValueError("unexpected output")
        if body.get("parameters") != {"content_type": "pd"}:
            raise ValueError("names are needed")
        return answer(body)

    server.answer, server.model = strict, chances
    assert_served(server.register("oip_v2", classes=["no", "yes"]), FRAME, chances)
    with pytest.raises(ModelRefused, match=r"(?s)predict_proba: .*unexpected.*\*: .*names are"):
        server.register("oip_v2", classes=["no", "yes"], remote={"layout": "matrix"})


@pytest.mark.parametrize("limit", [None, 1, 2, 50])
def test_no_request_passes_the_batch_size_and_a_change_is_still_noticed(server, limit):
    model = server.register(remote={"max_batch_size": limit})
    count = 3 * (limit or 2000)
    np.testing.assert_array_equal(predict(model, count), np.full((count, 1), 3.0))
    assert max(len(body["instances"]) for _, _, body in server.calls) <= (limit or 2000)
    server.model = lambda rows: 1.1 * score(rows) + 1
    with pytest.raises(RemoteFailure, match="no longer answers"):
        predict(model)


def test_tritons_batch_size_is_read_and_it_gets_nan(server):
    # This server answers every GET alike, so one object is both the metadata and the config.
    inputs = [{"name": "rows", "datatype": "FP64", "shape": [-1, 3]}]
    server.metadata, server.model = {"inputs": inputs, "max_batch_size": 16}, filled_score
    assert_served(server.register("oip_v2", GAPPED), GAPPED, filled_score)
    tensors = [body["inputs"][0] for _, _, body in server.calls]
    assert max(each["shape"][0] for each in tensors) == 16
    assert not any(None in each["data"] for each in tensors)


def as_tf_serving(server, inputs, model):
    """`inputs` has each tensor's dtype and shape, which requests must keep to."""

    def answer(body):
        tensors = {name: np.array(each) for name, each in body["inputs"].items()}
        for name, (dtype, shape) in inputs.items():
            kinds = {"DT_DOUBLE": "fi", "DT_INT64": "i", "DT_STRING": "U"}[dtype]
            if tensors[name].dtype.kind not in kinds or tensors[name].shape[1:] != shape[1:]:
                raise ValueError(f"{name} is not of the expected type")
        return {"outputs": model(**tensors)}

    described = {
        name: {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(n)} for n in shape]}}
        for name, (dtype, shape) in inputs.items()
    }
    signatures = {"signature_def": {"serving_default": {"inputs": described}}}
    server.metadata, server.answer = {"metadata": {"signature_def": signatures}}, answer
    return f"http://{server.host}/v1/models/m:predict"


def test_tf_serving_with_one_input(server):
    inputs = {"rows": ("DT_DOUBLE", (-1, 3))}
    url = as_tf_serving(server, inputs, lambda rows: filled_score(rows)[:, None].tolist())
    assert_served(register(url, "tf_serving", GAPPED), GAPPED, filled_score)
    server.metadata = None
    with pytest.raises(ModelRefused, match="serving_default"):
        register(url, "tf_serving", GAPPED)


def test_tf_serving_with_named_inputs_and_outputs(server):
    def truth(a, b, c):
        return np.nan_to_num(np.ravel(a), nan=7) * (c == "007") + b / 3

    def model(**tensors):
        return {"score": truth(**tensors).tolist(), "other": (-truth(**tensors)).tolist()}

    inputs = {"c": ("DT_STRING", (-1,)), "b": ("DT_INT64", (-1,)), "a": ("DT_DOUBLE", (-1, 1))}
    url = as_tf_serving(server, inputs, model)
    frame = GAPPED.assign(b=np.arange(40), c=["007", "NaN"] * 20)
    served = register(url, "tf_serving", frame, remote={"output": "score"})
    assert_served(served, frame, lambda rows: truth(rows.a, rows.b, rows.c))
    assert [each.accepts_missing for each in served.signature.features] == [True, False, False]
    with pytest.raises(ModelRefused, match=r"remote\.output"):
        register(url, "tf_serving", frame)
    with pytest.raises(InvalidInput, match=r"\['score', 'other'\]"):
        register(url, "tf_serving", frame, remote={"output": "absent"})


@pytest.mark.parametrize(
    "choice", [{"layout": "records", "protocol": "oip_v2"}, {"output": "y", "protocol": "mlflow"}]
)
def test_a_choice_that_the_protocol_lacks_is_refused(choice):
    with pytest.raises(ValidationError, match="has no"):
        RemoteSpec(url="http://127.0.0.1", **choice)


def test_retry_after_is_waited_for(server):
    model = server.register()
    server.faults = [status(429, **{"Retry-After": 1}), status(503, **{"Retry-After": "soon"})]
    started = time.monotonic()
    assert predict(model)[0, 0] == 3
    assert time.monotonic() - started >= 1.4


@pytest.mark.parametrize("is_date", [False, True])
def test_a_wait_beyond_the_time_out_fails_at_once_and_holds_later_calls_back(server, is_date):
    model = server.register()
    server.calls.clear()
    server.faults = [
        status(503, **{"Retry-After": formatdate(time.time() + 99) if is_date else 99})
    ]
    for _ in range(2):
        with pytest.raises(RemoteFailure, match=r"Try again in 9\d seconds"):
            predict(model)
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"headers": {"X-Key: 5ecret": ""}},
        {"headers": {"Content-Length": "5ecret"}},
        {"headers": {"authorization": "5ecret"}, "authorization": "5ecret"},
        {"headers": {"Authorization": "5ecret"}, "authorization": "5ecret"},
        {"header": {"X-Key": "5ecret"}},
    ],
)
def test_bad_headers_are_refused_unquoted(given):
    with pytest.raises(ValidationError, match="credential") as caught:
        ModelPolicy(remote_credentials={"team": {"hosts": ["127.0.0.1"], **given}})
    assert "5ecret" not in str(caught.value)


def test_a_refusal_that_repeats_a_header_is_not_passed_on(server):
    credential = {"hosts": [server.host], "headers": {"X-Key": "5ecrét"}}
    server.faults = [status(401, json.dumps("5ecrét has expired").encode())]
    with pytest.raises(ModelRefused, match="401") as caught:
        server.register(
            "mlflow", credential="team", policy={"remote_credentials": {"team": credential}}
        )
    assert "5ecr" not in caught.value.detail
