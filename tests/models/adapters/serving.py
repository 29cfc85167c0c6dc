"""Registers a model that a server on loopback runs, and compares it with brute force."""

from urllib.parse import urlsplit

import numpy as np

from tests.support.oracle import brute_force
from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.models.package import open_package, pack_remote
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.explanations import Options
from whyphi.schemas.specs import ModelFacts, RemoteSpec
from whyphi.tables.table import as_table


def register(url, protocol, frame, *, credential=None, policy=None, remote=None, **facts):
    policy = ModelPolicy(remote_hosts=(urlsplit(url).netloc,), **policy or {})
    spec = RemoteSpec(url=url, protocol=protocol, credential=credential, **remote or {})
    return open_package(pack_remote(spec, as_table(frame), ModelFacts(**facts), policy), policy)


def assert_served(model, frame, predict):
    background, row = frame[:10], frame[10:11]
    engine = Engine(model, build_background(as_table(background), model.signature.features), {})
    result = engine.explain(engine.plan(Options()), engine.parser.parse_any(row))
    assert not result.errors
    assert result.explainer == "exact"
    phi, base = brute_force(predict, row, background)
    if phi.ndim == 2:
        phi, base = phi[:, result.target_index[0]], base[result.target_index[0]]
    np.testing.assert_allclose(result.phi[0], phi, atol=1e-9)
    np.testing.assert_allclose(result.base_value[0], base, atol=1e-9)
