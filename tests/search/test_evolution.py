import numpy as np

from tenset.program.machine import Machine
from tenset.search.evolution import Evolution
from tenset.search.space import Space
from tests.models_for_tests import main_task

MACHINE = Machine(8, 16, 2, 32 << 10, 512 << 10, 32 << 20)
MATMUL = main_task("float[96,64] x", "y = MatMul(x, w)", w=(64, 256))


def closeness_to(wanted):
    return lambda programs: np.array(
        [1 / (1 + len(set(each.steps) ^ set(wanted.steps))) for each in programs]
    )


def test_it_climbs_to_the_program_that_scores_best():
    wanted = Space(MATMUL, MACHINE, 1).sample().program
    evolution = Evolution(Space(MATMUL, MACHINE, 2), closeness_to(wanted), 0)
    assert wanted in [each.program for each in evolution.propose(4, effort=4)]


def test_it_never_proposes_a_measured_program_and_ends_with_the_space():
    task = main_task("float[4,8] x", "y = Relu(x)")
    first = Space(task, MACHINE, 0).sample().program
    logged = first._replace(
        steps=[[list(p) if isinstance(p, tuple) else p for p in step] for step in first.steps]
    )
    evolution = Evolution(Space(task, MACHINE, 0), lambda each: np.ones(len(each)), 0, [logged])
    programs = [each.program for each in evolution.propose(50)]
    assert programs and first not in programs and len(set(programs)) == len(programs)
    assert evolution.propose(1) == []


def test_one_seed_gives_one_search():
    score = closeness_to(Space(MATMUL, MACHINE, 1).sample().program)
    first, again, other = (
        Evolution(Space(MATMUL, MACHINE, seed), score, seed).propose(8) for seed in (3, 3, 4)
    )
    assert first == again != other
