"""Minimise tables on one or two variables with HiGHS, as a programme over their marginals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import highspy
import numpy as np

# Of branching: a bound on planning time. A count, because every host must reach the same plan.
_MOST_NODES = 50


def solve_programme(
    costs: Mapping[tuple[int, ...], np.ndarray], sizes: Sequence[int]
) -> dict[int, int]:
    variables = sorted({variable for scope in costs for variable in scope})
    bounds = np.cumsum([0] + [sizes[variable] for variable in variables])
    shares = {v: np.arange(start, end) for v, start, end in zip(variables, bounds, bounds[1:])}
    objective = [costs.get((v,), np.zeros(sizes[v])) for v in variables]
    rows = [(shares[variable][None], 1.0) for variable in variables]  # each picks one value
    columns = int(bounds[-1])
    for scope, table in costs.items():
        if len(scope) == 2:  # the pairs' shares add up to each variable's own
            pairs = columns + np.arange(table.size).reshape(table.shape)
            rows += [(np.c_[shares[v], side], -1.0) for v, side in zip(scope, (pairs, pairs.T))]
            objective.append(table.ravel())
            columns += table.size
    solver = _solver(np.concatenate([cost - cost.min() for cost in objective]), rows)
    solver.run()
    found = np.array(solver.getSolution().col_value[: bounds[-1]])
    if np.any((found > 1e-4) & (found < 1 - 1e-4)):
        whole = np.full(len(found), highspy.HighsVarType.kInteger)
        solver.changeColsIntegrality(len(found), np.arange(len(found), dtype=np.int32), whole)
        solver.run()
        if solver.getSolution().value_valid:
            found = np.array(solver.getSolution().col_value)
    return {variable: int(found[shares[variable]].argmax()) for variable in variables}


def _solver(objective: np.ndarray, rows: Sequence[tuple[np.ndarray, float]]) -> highspy.Highs:
    """Each block of `rows` lists its rows' columns, with the coefficient of the first."""
    solver = highspy.Highs()
    options: dict[str, bool | float | str] = {
        "output_flag": False,
        "parallel": "off",
        "presolve": "off",  # elimination has done its work, and it would double the time
        "mip_max_nodes": _MOST_NODES,
        "mip_rel_gap": 1e-3,
    }
    for name, value in options.items():
        solver.setOptionValue(name, value)
    possible = np.isfinite(objective)
    objective = np.where(possible, objective, 0)
    count, positive = len(objective), objective[objective > 0]
    scale = float(np.median(positive)) if positive.size else 1.0  # tolerances are absolute
    solver.addVars(count, np.zeros(count), possible.astype(float))
    solver.changeColsCost(
        count, np.arange(count, dtype=np.int32), np.minimum(objective / scale, 1e9)
    )
    lengths = np.concatenate([np.full(len(block), block.shape[1]) for block, _ in rows])
    firsts = np.concatenate([np.full(len(block), first) for block, first in rows])
    starts = (lengths.cumsum() - lengths).astype(np.int32)
    index = np.concatenate([block.ravel() for block, _ in rows]).astype(np.int32)
    values, totals = np.ones(len(index)), np.maximum(firsts, 0)
    values[starts] = firsts
    solver.addRows(len(starts), totals, totals, len(index), starts, index, values)
    return solver
