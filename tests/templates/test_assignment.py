import itertools

import numpy as np
import pytest

from tenset.templates.assignment import SOLVERS, Problem, TooManyStates, solve_dp, solve_pbqp


def random_problem(generator, sizes, pairs):
    edges = {(a, b): generator.random((sizes[a], sizes[b])) for a, b in pairs}
    return Problem([generator.random(size) for size in sizes], edges)


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_equal_brute_force_on_small_random_graphs(solver):
    generator = np.random.default_rng(0)
    for _ in range(150):
        sizes, density = generator.integers(1, 4, generator.integers(1, 8)), generator.random()
        pairs = itertools.combinations(range(len(sizes)), 2)
        problem = random_problem(
            generator, sizes, [p for p in pairs if generator.random() < density]
        )
        least = min(map(problem.cost, itertools.product(*map(range, sizes))))
        assert problem.cost(SOLVERS[solver](problem)) == pytest.approx(least)


def test_pbqp_needs_no_guess_on_a_long_residual_network():
    pairs = [(n, n + 1) for n in range(600)] + [(n, n + 3) for n in range(0, 598, 3)]
    problem = random_problem(np.random.default_rng(0), [12] * 601, pairs)
    exact = problem.cost(solve_dp(problem))
    assert problem.cost(solve_pbqp(problem, max_branches=0)) == pytest.approx(exact)


def test_dp_gives_up_where_many_tensors_stay_alive_and_pbqp_does_not():
    problem = random_problem(np.random.default_rng(0), [10] * 13, [(n, 12) for n in range(12)])
    with pytest.raises(TooManyStates):
        solve_dp(problem)
    leaves = sum((problem.edges[n, 12] + problem.nodes[n][:, None]).min(0) for n in range(12))
    assert problem.cost(solve_pbqp(problem)) == pytest.approx((leaves + problem.nodes[12]).min())
