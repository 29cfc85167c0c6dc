"""The kernels for columns that depend on several players, against brute force."""

from itertools import combinations

import numpy as np
import pytest

from tests.support import forests
from tests.support.oracle import brute_force
from whyphi.models.trees import Tree, build_forest
from whyphi.shapley.mixtures import table, walk
from whyphi.shapley.mixtures.design import find_design
from whyphi.shapley.mixtures.mixer import Mixer, TransformedBackground

SEEDS = [*range(40), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(40, 1000))]


def as_flags(sets, width):
    return np.array([np.isin(range(width), each) for each in sets])


def random_front(rng, n_features, n_columns):
    """Each column is a random function of up to four features, with ties, gaps and infinities."""
    sets = [rng.permutation(n_features)[: rng.integers(0, 5)] for _ in range(n_columns)]
    factors, outcomes = rng.integers(1, 50, n_features), forests.random_rows(rng, 53, n_columns)

    def transform(values):
        keys = (np.nan_to_num(values, nan=7, posinf=8, neginf=9) * 4).astype(int) * factors
        return np.column_stack(
            [outcomes[keys[:, own].sum(axis=1) % 53, column] for column, own in enumerate(sets)]
        )

    return transform, as_flags(sets, n_features)


def mixtures_of(transform, row, background, reads, players=None, *, is_known=True, most_rows=10**6):
    players = np.arange(background.shape[1]) if players is None else players
    mixer = Mixer(
        TransformedBackground(background, transform(background), players),
        reads,
        find_design(reads),
        np.ones(len(reads), bool),
        is_known=is_known,
    )
    own, [mixtures] = mixer.mix(transform, row[None], most_rows)
    np.testing.assert_array_equal(own, transform(row[None]))
    return mixtures


@pytest.mark.parametrize("seed", SEEDS)
def test_trees_sums_and_look_ups_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    n_features, n_columns = rng.integers(1, 9), rng.integers(1, 12)
    transform, by_feature = random_front(rng, n_features, n_columns)
    player_of = np.unique(rng.integers(0, 2 * n_features, n_features), return_inverse=True)[1]
    players = [np.flatnonzero(player_of == each).tolist() for each in range(player_of.max() + 1)]
    background = forests.random_rows(rng, rng.choice([1, 7, 64, 65, 130]), n_features)
    weights, row = (
        rng.dirichlet(np.ones(len(background))),
        forests.random_rows(rng, 1, n_features)[0],
    )
    reads = by_feature @ as_flags(players, n_features).T
    mixtures = mixtures_of(transform, row, background, reads, player_of)

    def truth(predict):
        return brute_force(predict, row, background, weights=weights, players=players)[0]

    forest = forests.random_forest(rng, n_columns, 4, 7)
    expected = truth(lambda rows: forests.predict(forest, transform(rows))[:, 0])
    np.testing.assert_allclose(
        walk.forest_values(forest, 0, mixtures, weights), expected, atol=1e-12
    )

    others, held = rng.integers(len(background), size=50), rng.random((50, len(players))) < 0.5
    hybrids = np.where(held[:, player_of], row, background[others])
    np.testing.assert_array_equal(table.look_up(mixtures, others, held), transform(hybrids))

    def finite(values):
        return np.nan_to_num(transform(values), nan=5, posinf=6, neginf=7)

    coefficients = rng.normal(size=n_columns)
    mixtures = mixtures_of(finite, row, background, reads, player_of)
    np.testing.assert_allclose(
        table.linear_values(mixtures, coefficients, weights),
        truth(lambda rows: finite(rows) @ coefficients),
        atol=1e-11,
    )


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_dependencies_that_were_missed_are_found_for_the_row(seed):
    rng = np.random.default_rng(seed)
    transform, reads = random_front(rng, 7, 6)
    background, row = forests.random_rows(rng, 30, 7), forests.random_rows(rng, 1, 7)[0]
    believed = reads & (rng.random(reads.shape) < 0.6)
    mixtures = mixtures_of(transform, row, background, believed, is_known=False)
    others, held = (
        np.arange(30).repeat(128),
        np.tile(np.arange(128)[:, None] >> np.arange(7) & 1, (30, 1)) > 0,
    )
    hybrids = np.where(held, row, background[others])
    np.testing.assert_array_equal(table.look_up(mixtures, others, held), transform(hybrids))


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_a_branch_on_one_value_of_the_row_and_one_of_the_background_is_always_found(seed):
    rng = np.random.default_rng(seed)
    background, row = rng.normal(size=(128, 15)), rng.normal(size=15)
    (own, other), odd = 1 + rng.permutation(14)[:2], rng.integers(128)

    def transform(values):
        is_rare = (values[:, own] == row[own]) & (values[:, other] == background[odd, other])
        return values[:, :1] + is_rare[:, None]

    mixtures = mixtures_of(transform, row, background, as_flags([[0]], 15), is_known=False)
    assert set(mixtures.design.players[0]) == {0, own, other}


def test_a_row_has_no_mixtures_if_it_makes_a_column_read_too_much():
    def transform(values):
        return np.where(values[:, :1] > 100, values.sum(axis=1, keepdims=True), values[:, :1])

    rng = np.random.default_rng(0)
    background, reads = rng.normal(size=(20, 12)), as_flags([[0]], 12)
    ordinary, odd = rng.normal(size=12), np.full(12, 200.0)
    assert mixtures_of(transform, ordinary, background, reads, is_known=False) is not None
    assert mixtures_of(transform, odd, background, reads, is_known=False) is None


@pytest.mark.parametrize(
    ("sets", "width", "count"),
    [
        ([[0], [1], []], 2, 2),
        ([[0, 1], [1, 2], [3, 4]], 5, 4),
        (list(combinations(range(16), 3)), 16, 32),
        (list(combinations(range(100), 2)), 100, 256),
    ],
)
def test_a_design_is_small_and_holds_every_pattern(sets, width, count):
    design = find_design(as_flags(sets, width))
    assert len(design.coalitions) == count
    assert not design.coalitions[0].any()
    assert design.coalitions[-1].all()
    for own, mixture in zip(sets, design.mixture, strict=True):
        patterns = np.arange(2 ** len(own))
        held = design.coalitions[mixture[patterns]][:, list(own)]
        np.testing.assert_array_equal(held, patterns[:, None] >> np.arange(len(own)) & 1)


@pytest.mark.parametrize(("length", "fits"), [(32, True), (33, False)])
def test_a_path_may_have_64_players(length, fits):
    """A chain that pays 1 if every product of two neighbouring features is positive."""
    node = np.arange(2 * length + 1)
    is_inner = (node % 2 == 0) & (node < 2 * length)
    chain = Tree(
        left=np.where(is_inner, node + 1, -1),
        right=np.where(is_inner, node + 2, -1),
        column=node // 2 % length,
        threshold=np.zeros(len(node)),
        missing_left=is_inner,
        value=(node == 2 * length).astype(float),
    )
    reads = np.eye(length, dtype=bool).repeat(2, axis=1)
    mixtures = mixtures_of(
        lambda v: v[:, ::2] * v[:, 1::2], np.ones(2 * length), np.zeros((1, 2 * length)), reads
    )
    phi = walk.forest_values(build_forest([chain], 0.0), 0, mixtures, np.ones(1))
    if fits:
        np.testing.assert_allclose(phi, 1 / 64)
    else:
        assert phi is None
