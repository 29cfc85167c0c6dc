from whyphi.explain.games import GameSolver, count_players_read
from whyphi.explain.recipe import Recipe, Setting
from whyphi.shapley import exact


def _cost(setting: Setting) -> int:
    return len(setting.references.rows) * exact.count_hybrids(count_players_read(setting))


def _prepare(setting: Setting) -> GameSolver:
    return GameSolver(setting, lambda game, budget: exact.solve(game))


RECIPE = Recipe("exact", 1, lambda setting: None, _cost, _prepare)
