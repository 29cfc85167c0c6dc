"""Compiles every kernel, or loads it from the cache, so that no request has to."""

from itertools import product

import numpy as np

from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.explain.methods import RECIPES
from whyphi.explain.plan import fitting_methods
from whyphi.models.cuts import Intake
from whyphi.models.encoders import unchanged
from whyphi.models.links import Link
from whyphi.models.model import BlackBox, Front, Head, Model, Scorer
from whyphi.models.trees import Tree, build_forest
from whyphi.schemas.explanations import Options
from whyphi.schemas.signature import Feature, Signature
from whyphi.shapley.forms import Layer, Linear, Network, RbfMachine
from whyphi.shapley.tree.warm_up import warm_up as warm_up_trees
from whyphi.tables.table import as_table

# Too many to enumerate within `_BUDGET`, so that the estimators really sample.
_COLUMNS = 9
_BUDGET = 1200
_REFERENCES = 30  # more than `sampling` can afford, so that it draws some


def compile_kernels() -> None:
    """Put a small model of each kind through each method that fits it."""
    rng = np.random.default_rng(0)
    features = tuple(Feature(name=f"x{column}") for column in range(_COLUMNS))
    signature = Signature(
        features=features,
        task="classification",
        targets=(0, 1),
        units={"raw": "log-odds", "probability": "probability"},
    )
    background = build_background(as_table(rng.normal(size=(_REFERENCES, _COLUMNS))), features)
    plain, heads = unchanged(_COLUMNS), _heads(rng)
    for encoder, head in [*product([plain], heads), *product([_front(features)], heads[:2])]:
        raw = Scorer(encoder, head, Link("margin"))
        model = Model(signature, {"raw": raw, "probability": raw._replace(link=Link("logistic"))})
        engine = Engine(model, background, {}, budgets=dict.fromkeys(signature.units, _BUDGET))
        row = engine.parser.parse_any(rng.normal(size=_COLUMNS))
        for scale in signature.units:
            for method in fitting_methods(engine.prepared(scale).context(1)):
                pairs = 1 if RECIPES[method].cost_with_pairs else None
                engine.explain(
                    engine.plan(Options(explainer=method, scale=scale, interactions=pairs)), row
                )
    warm_up_trees()


def _front(features: tuple[Feature, ...]) -> Front:
    """Multiplies each feature by the first."""
    reads = np.eye(_COLUMNS, dtype=np.bool_)
    reads[:, 0] = True
    intake = Intake(features, unchanged(_COLUMNS))
    return Front(lambda rows: rows.values * rows.values[:, :1], intake, reads, is_known=False)


def _heads(rng: np.random.Generator) -> list[Head]:
    nodes = np.arange(2**6 - 1)
    is_split = nodes < 2**5 - 1
    tree = Tree(
        left=np.where(is_split, 2 * nodes + 1, -1),
        right=np.where(is_split, 2 * nodes + 2, -1),
        column=nodes % _COLUMNS,
        threshold=rng.normal(size=len(nodes)),
        missing_left=is_split,
        value=rng.normal(size=len(nodes)),
    )
    hidden = Layer(rng.normal(size=(_COLUMNS, 4)), np.zeros(4), "relu")
    return [
        build_forest([tree], 0.0),
        Linear(rng.normal(size=(_COLUMNS, 1)), np.zeros(1)),
        Network((hidden, Layer(rng.normal(size=(4, 1)), np.zeros(1), "identity"))),
        RbfMachine(rng.normal(size=(3, _COLUMNS)), rng.normal(size=(3, 1)), np.zeros(1), 0.1),
        BlackBox(lambda rows: rows.values.prod(axis=1, keepdims=True), "It is an example."),
    ]
