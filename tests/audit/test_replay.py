"""Replay as a later release would run it: the store is real, and the surroundings have changed."""

from contextlib import closing
from functools import partial

import pytest

from tests.support.examples import APPLICANT, neighbours
from tests.support.server import ok
from whyphi.audit.replay import Evidence, replay
from whyphi.explain.methods import RECIPES
from whyphi.models.policy import ModelPolicy
from whyphi.registry.cache import EngineCache
from whyphi.schemas.registry import VersionFacts
from whyphi.shapley.sampling import kernel
from whyphi.store.blobs import get_blob
from whyphi.store.database import Database


@pytest.fixture
def read_file(any_server):
    with closing(Database(any_server.data_dir)) as database:
        yield partial(get_blob, database)


def replayed(server, answer, read_file, **changes):
    record = ok(server.http.get(f"/explanations/{answer['id']}")) | changes
    version = VersionFacts(**ok(server.http.get(f"/models/{answer['model']['name']}/versions/1")))
    method = answer["explainer"]["type"]
    envelope = f"{method}/{record['provenance']['method_versions'][method]}"
    cache = EngineCache(read_file, ModelPolicy(), max_bytes=2**28, memory_budget=0)
    return replay([Evidence(record, envelope, version, None)], cache)[0]


@pytest.mark.parametrize("explainer", ["auto", "kernel", "permutation", "sampling"])
def test_each_estimate_replays_to_the_last_digit(any_server, explainer):
    answer = any_server.explain(
        "neighbours", neighbours().row(3), explainer=explainer, tolerance=0.01, reasons=3
    )
    outcome = ok(any_server.http.post(f"/explanations/{answer['id']}/replay"))
    assert outcome == {
        "outcome": "match",
        "max_difference": 0,
        "cause": None,
        "within_errors": False,
    }


@pytest.mark.parametrize("sampler_has_changed", [False, True])
def test_only_a_samplers_new_version_may_differ_within_the_errors(
    any_server, read_file, monkeypatch, sampler_has_changed
):
    exact = any_server.explain("credit", APPLICANT)
    sampled = any_server.explain(
        "neighbours", neighbours().row(0), explainer="permutation", tolerance=0.05, reasons=1
    )
    for method in ("tree", "permutation") if sampler_has_changed else ():
        monkeypatch.setitem(RECIPES, method, RECIPES[method]._replace(version=99))

    def outcome(answer, **changes):
        return replayed(any_server, answer, read_file, **changes).outcome

    def moved(answer, player, distance):
        return answer["phi"] | {player: answer["phi"][player] + distance}

    assert outcome(exact) == outcome(sampled) == "match"
    assert replayed(any_server, sampled, read_file).within_errors == sampler_has_changed
    assert outcome(exact, phi=moved(exact, next(iter(exact["phi"])), 1e-3)) == "mismatch"
    player, error = max(sampled["sampling_error"].items(), key=lambda pair: pair[1])
    assert outcome(sampled, phi=moved(sampled, player, 8 * error)) == "mismatch"
    assert outcome(sampled, base_value=sampled["base_value"] + error) == "mismatch"
    assert outcome(sampled, reasons=[{"code": "other", "certain": True}]) == "mismatch"

    if_changed = "match" if sampler_has_changed else "mismatch"
    assert outcome(sampled, phi=moved(sampled, player, 2 * error)) == if_changed
    assert outcome(sampled, reasons=[{"code": "other", "certain": False}]) == if_changed


@pytest.mark.parametrize("interactions", [None, 3])
def test_an_estimate_matches_the_other_draws_of_a_later_version(
    any_server, read_file, monkeypatch, interactions
):
    options = {"explainer": "kernel", "tolerance": 0.02, "interactions": interactions}
    answer = any_server.explain("neighbours", neighbours().row(3), **options)
    draw_pairs = kernel.draw_pairs

    def other_draws(differs, n_draws, generator):
        return draw_pairs(differs, n_draws, generator.spawn(1)[0])

    monkeypatch.setattr(kernel, "draw_pairs", other_draws)
    assert replayed(any_server, answer, read_file).outcome == "mismatch"

    recipe = RECIPES["kernel"]
    monkeypatch.setitem(RECIPES, "kernel", recipe._replace(version=recipe.version + 1))
    later = replayed(any_server, answer, read_file)
    assert (later.outcome, later.within_errors) == ("match", True)
    assert later.max_difference > 1e-6


def test_a_model_that_no_longer_loads_is_the_stated_cause(any_server, read_file):
    answer = any_server.explain("credit", APPLICANT)

    def read_with_a_broken_model(digest):
        return read_file(digest)[: None if digest == answer["background"]["sha256"] else 100]

    outcome = replayed(any_server, answer, read_with_a_broken_model)
    assert (outcome.outcome, "no longer loads" in outcome.cause) == ("unavailable", True)
