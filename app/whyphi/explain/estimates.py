"""The recipe of an estimator, which is the same for all of them."""

from whyphi.explain.games import GameSolver, count_players_read
from whyphi.explain.recipe import Recipe, Setting
from whyphi.shapley.estimation import Estimator


def estimator_recipe(estimator: Estimator, *, version: int) -> Recipe:
    def objection(setting: Setting) -> str | None:
        count = count_players_read(setting)
        if count <= estimator.max_players:
            return None
        return (
            f"it serves up to {estimator.max_players:,} features or groups, "
            f"and the model reads {count:,}"
        )

    def cost(setting: Setting) -> int:
        return estimator.minimum(count_players_read(setting), len(setting.references.rows))

    return Recipe(
        "estimate", version, objection, cost, lambda setting: GameSolver(setting, estimator.solve)
    )
