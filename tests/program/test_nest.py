import pytest

from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.nest import loop_nest

a, b = placeholder("a", (10, 8)), placeholder("b", (8, 16))
product = compute("c", (10, 16), lambda i, j, k: a(i, k) * b(k, j), "i j", (8,), "k")
MATMUL = ComputeGraph.of([a, b, product], ["a", "b", "c"])


def test_a_nest_prints_as_loops():
    steps = [
        ["CHW", 2, "local"],
        ["SP", 3, 0, 10, [4], 1],
        ["PR", 3, 1, "shift_tail"],
        ["AN", 3, 0, 3],
        ["CA", 2, 3, 0],
        ["RE", 2, [2, 0, 1]],
        ["AN", 2, 1, 1],
        ["AN", 2, 2, 2],
    ]
    assert str(loop_nest(MATMUL, steps)).splitlines() == [
        "parallel i.0 in 3:",
        "  for k in 8:",
        "    unroll i_c in 4:",
        "      vectorize j_c in 16:",
        "        c.local += ...",
        "  for i.1 in 4:  # shift_tail",
        "    for j in 16:",
        "      c = ...",
    ]


@pytest.mark.parametrize(
    "steps",
    [
        [["SP", 2, 3, 8, [2], 1]],
        [["SP", 2, 0, 10, [0], 1]],
        [["SP", 0, 0, 10, [2], 1]],
        [["RE", 2, [0, 0, 1]]],
        [["FU", 2, [0, 2]]],
        [["CI", 2]],
        [["CA", 2, 2, 0]],
        [["XX", 2]],
        [["FSP", 2, 0, 0, 1]],
        [["RF", 2, 0, 0]],
        [["AN", -1, 0, 1]],
        [["SP", 2, 0, 10, [4], 1], ["PR", 2, 1, "shift_tail"]],
    ],
)
def test_steps_that_do_not_fit_are_refused(steps):
    with pytest.raises(ProgramError):
        loop_nest(MATMUL, steps)


def test_the_digest_ignores_names_but_not_constants():
    def scaled(name, factor):
        source = placeholder(name, (4,))
        result = compute(f"{name}2", (4,), lambda i: source(i) * factor, name)
        return ComputeGraph.of([source, result], [name, result.name]).digest

    assert scaled("x", 0.1) == scaled("y", 0.1) != scaled("x", 0.1000001)
