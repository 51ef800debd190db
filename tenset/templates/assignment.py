"""Give each node one of its options, so that the costs of the nodes and the edges are least.

Both solvers take nodes away one at a time, and fold each one's best response into its neighbours.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

MAX_STATES = 1 << 22
_MAX_BRANCHES = 256


class Problem(NamedTuple):
    nodes: Sequence[np.ndarray]  # the finite cost of each option
    edges: Mapping[tuple[int, int], np.ndarray]  # [option of the first, of the second and later]

    def cost(self, choices: Sequence[int]) -> float:
        own = sum(costs[choice] for costs, choice in zip(self.nodes, choices, strict=True))
        return float(own + sum(each[choices[a], choices[b]] for (a, b), each in self.edges.items()))


class TooManyStates(Exception):
    """Its argument is how many."""


def solve_dp(problem: Problem, max_states: int = MAX_STATES) -> list[int]:
    """Exact. It goes through the nodes in order. A state is the choices of all the nodes that still
    have an edge ahead, so tensors that live long multiply the states."""
    last_use = list(range(len(problem.nodes)))
    earlier: list[list[int]] = [[] for _ in problem.nodes]
    for first, second in problem.edges:
        last_use[first] = max(last_use[first], second)
        earlier[second].append(first)
    # A node without a choice takes no axis: NumPy allows only so many.
    live: list[int] = []
    table = np.zeros(())
    responses: list[tuple[int, list[int], np.ndarray]] = []
    for node, costs in enumerate(problem.nodes):
        if (states := table.size * len(costs)) > max_states:
            raise TooManyStates(states)
        table = table[..., None] + costs
        for other in earlier[node]:
            shape = [len(problem.nodes[each]) if each == other else 1 for each in live]
            table = table + problem.edges[other, node].reshape(*shape, -1)
        live.append(node)
        for done in [
            each for each in live if last_use[each] == node or len(problem.nodes[each]) == 1
        ]:
            axis = live.index(done)
            live.remove(done)
            responses.append((done, live.copy(), table.argmin(axis).astype(np.int32)))
            table = table.min(axis)
    choices = [0] * len(problem.nodes)
    for node, others, best in reversed(responses):
        choices[node] = int(best[tuple(choices[other] for other in others)])
    return choices


class _Graph(NamedTuple):
    """Arrays are replaced and never changed, so copies can share them."""

    costs: dict[int, np.ndarray]
    edges: dict[int, dict[int, np.ndarray]]  # each way round

    def copy(self) -> "_Graph":
        return _Graph(dict(self.costs), {node: dict(each) for node, each in self.edges.items()})

    def join(self, first: int, second: int, costs: np.ndarray) -> None:
        costs = costs + self.edges[first].get(second, 0)
        self.edges[first][second], self.edges[second][first] = costs, costs.T

    def take(self, node: int) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        for other in self.edges[node]:
            del self.edges[other][node]
        return self.costs.pop(node), self.edges.pop(node)

    def fix(self, node: int, choice: int) -> float:
        costs, edges = self.take(node)
        for other, each in edges.items():
            self.costs[other] = self.costs[other] + each[choice]
        return float(costs[choice])


def solve_pbqp(problem: Problem, max_branches: int = _MAX_BRANCHES) -> list[int]:
    """Partitioned boolean quadratic programming, after Hames and Scholz (2006).

    A node with at most two neighbours goes without loss, which is all that chains, branches and
    residual adds need. Where none is left it tries the options of the busiest node, the likeliest
    first. So it is exact until `max_branches` second guesses are spent.
    """
    graph = _Graph(dict(enumerate(problem.nodes)), {node: {} for node in range(len(problem.nodes))})
    for (first, second), costs in problem.edges.items():
        graph.join(first, second, costs)
    spare = max_branches

    def solve(graph: _Graph) -> tuple[float, dict[int, int]]:
        nonlocal spare
        total, responses = _reduce(graph)
        least, choices = (math.inf if graph.costs else 0), dict[int, int]()
        if graph.costs:
            node = max(graph.costs, key=lambda node: len(graph.edges[node]))
            edges = graph.edges[node]
            bounds = graph.costs[node] + sum((edges[n] + graph.costs[n]).min(1) for n in edges)
            for rank, choice in enumerate(np.argsort(bounds, kind="stable").tolist()):
                if rank and (spare := spare - 1) < 0:
                    break
                rest = graph.copy()
                own = rest.fix(node, choice)
                cost, others = solve(rest)
                if own + cost < least:
                    least, choices = own + cost, others | {node: choice}
        for node, neighbours, best in reversed(responses):
            choices[node] = int(best[tuple(choices[other] for other in neighbours)])
        return total + least, choices

    choices = solve(graph)[1]
    return [choices[node] for node in range(len(problem.nodes))]


def _reduce(graph: _Graph) -> tuple[float, list[tuple[int, list[int], np.ndarray]]]:
    """Takes away all that can go without loss. Returns its cost, and each node's best responses."""
    total, responses, waiting = 0.0, [], list(graph.costs)
    while waiting:
        if (node := waiting.pop()) not in graph.costs:
            continue
        neighbours = list(graph.edges[node])
        if len(graph.costs[node]) == 1:
            total += graph.fix(node, 0)
            responses.append((node, list[int](), np.zeros((), int)))
        elif len(neighbours) <= 2:
            table, edges = graph.take(node)
            for number, each in enumerate(edges.values()):
                table = table[..., None] + np.expand_dims(each, tuple(range(1, number + 1)))
            responses.append((node, neighbours, table.argmin(0)))
            if len(neighbours) == 2:
                graph.join(neighbours[0], neighbours[1], table.min(0))
            elif neighbours:
                graph.costs[neighbours[0]] = graph.costs[neighbours[0]] + table.min(0)
            else:
                total += float(table.min())
        else:
            continue
        waiting += neighbours
    return total, responses


SOLVERS: dict[str, Callable[[Problem], list[int]]] = {"dp": solve_dp, "pbqp": solve_pbqp}
