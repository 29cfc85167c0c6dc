"""Closed forms for a `Sum`. Shapley values are additive, so each member is solved by itself."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from whyphi.explain.methods.recipe import BulkSolver, Recipe, RowSolver, Solver, SolverContext
from whyphi.models.encoders import unchanged
from whyphi.models.model import Scorer
from whyphi.models.sums import Member, Sum
from whyphi.shapley.arrays import Floats
from whyphi.shapley.forest import Forest
from whyphi.shapley.game import Budget, Solution
from whyphi.shapley.mixtures.design import Design
from whyphi.shapley.mixtures.table import Mixtures
from whyphi.shapley.pairs import Pairs, count_pairs
from whyphi.tables.rows import Rows


def over_members(recipe: Recipe, simpler: Sequence[Recipe] = ()) -> Recipe:
    """Extend a recipe to sums of models, if each member fits it or one of `simpler`."""

    def recipes(context: SolverContext) -> Iterator[tuple[Recipe | None, SolverContext]]:
        for member in cast(Sum, context.scorer.head).members:
            own = _context_of(member, context)
            fitting = (each for each in (*simpler, recipe) if not each.objection(own))
            yield None if member.curves else next(fitting, None), own

    def objection(context: SolverContext) -> str | None:
        if not isinstance(context.scorer.head, Sum):
            return recipe.objection(context)
        if not context.scorer.link.is_linear:
            return "the model is a sum of its members only before its link, on the scale `raw`"
        found = [each for each, _ in recipes(context)]
        if None in found or recipe not in found:
            return "it does not serve the models that this one combines, on this scale"
        return None

    def cost(context: SolverContext) -> int:
        if not isinstance(context.scorer.head, Sum):
            return recipe.cost(context)
        return sum(each.cost(own) for each, own in recipes(context) if each)

    def prepare(context: SolverContext) -> BulkSolver | RowSolver:
        if not isinstance(head := context.scorer.head, Sum):
            return recipe.prepare(context)
        score, factor = context.scorer.link.score_of(context.target)
        terms = []
        for member, (each, own) in zip(head.members, recipes(context), strict=True):
            assert each is not None
            outputs = member.outputs(member.head.scores(own.references.rows))
            for output in np.flatnonzero(member.weights[:, score]).tolist():
                solver = each.prepare(
                    own._replace(target=output, reference_outputs=outputs[:, output].copy())
                )
                terms.append(_Term(member, output, factor * member.weights[output, score], solver))
        solver_type = _BulkSum if recipe.is_bulk else _RowSum
        return solver_type(terms, context.references.n_players)

    return recipe._replace(objection=objection, cost=cost, prepare=prepare)


def _context_of(member: Member, context: SolverContext) -> SolverContext:
    references = context.references
    return context._replace(
        scorer=Scorer(unchanged(len(member.columns)), member.head, member.link),
        references=references._replace(
            rows=references.rows.take(member.columns, axis=1),
            player_of_column=references.player_of_column[member.columns],
        ),
        mixed_reads=None if context.mixed_reads is None else context.mixed_reads[member.columns],
    )


class _Term(NamedTuple):
    """One output of one member, with its weight in the sum."""

    member: Member
    output: int
    weight: float
    solver: BulkSolver | RowSolver

    def columns_of(self, rows: Floats) -> Floats:
        return rows.take(self.member.columns, axis=1)

    def solve_row(self, row: Floats, budget: Budget) -> Solution:
        """This member's unweighted Shapley values for a `row` of shape (1, the sum's columns)."""
        own = self.columns_of(row)
        if isinstance(self.solver, RowSolver):
            outputs = self.member.outputs(self.member.head.scores(own))
            return self.solver.solve(Rows(own), float(outputs[0, self.output]), budget)
        [phi], pairs = self.solver.solve(own, 1), None
        if budget.with_pairs:
            found = self.solver.solve_pairs(own, count_pairs(len(phi)), 1)
            [pairs] = found.halves(2 * found.values, len(phi))
        return Solution(phi, pairs=pairs)

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        coalitions, *by_column = mixtures.design
        design = Design(coalitions, *(each[self.member.columns] for each in by_column))
        own = Mixtures(design, *map(self.columns_of, (mixtures.background, mixtures.mixed)))
        return self.solver.solve_mixed(own, prediction, budget)


class _Terms(Solver):
    def __init__(self, terms: list[_Term], n_players: int) -> None:
        self._terms, self._n_players = terms, n_players
        self.nbytes = sum(term.solver.nbytes for term in terms)
        self.is_ready_for_pairs = all(term.solver.is_ready_for_pairs for term in terms)

    def prepare_pairs(self) -> None:
        for term in self._terms:
            term.solver.prepare_pairs()
        self.nbytes = sum(term.solver.nbytes for term in self._terms)
        self.is_ready_for_pairs = True

    def solve_mixed(self, mixtures: Mixtures, prediction: float, budget: Budget) -> Solution:
        return self._add(lambda term: term.solve_mixed(mixtures, prediction, budget), budget)

    def _add(self, solve: Callable[[_Term], Solution], budget: Budget) -> Solution:
        phi = np.zeros(self._n_players)
        pairs = np.zeros((len(phi), len(phi))) if budget.with_pairs else None
        for term in self._terms:
            solution = solve(term)
            phi += term.weight * solution.phi
            if pairs is not None:
                pairs += term.weight * cast(Floats, solution.pairs)
        return Solution(phi, pairs=pairs)


class _BulkSum(_Terms, BulkSolver):
    """Trees and linear models. `add_up` has merged the trees, so at most one term has pairs."""

    def solve(self, rows: Floats, threads: int) -> Floats:
        phi = np.zeros((len(rows), self._n_players))
        for term in self._terms:
            phi += term.weight * cast(BulkSolver, term.solver).solve(term.columns_of(rows), threads)
        return phi

    def solve_pairs(self, rows: Floats, count: int, threads: int) -> Pairs:
        trees = [term for term in self._terms if isinstance(term.member.head, Forest)]
        if not trees:
            return Pairs.zeros(len(rows), count, self._n_players)
        [term] = trees
        found = cast(BulkSolver, term.solver).solve_pairs(term.columns_of(rows), count, threads)
        return found._replace(values=term.weight * found.values + 0.0)


class _RowSum(_Terms, RowSolver):
    def solve(self, row: Rows, prediction: float, budget: Budget) -> Solution:
        return self._add(lambda term: term.solve_row(row.values, budget), budget)
