import itertools

import pytest

from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.target import parse_target
from tenset.program.task import Program
from tenset.search.space import Space
from tenset.search.transplant import transplant
from tenset.tuning.imported import built_in_tasks
from tenset.tuning.loaded import LoadedLogs
from tests.backend.running import error_of
from tests.models_for_tests import main_task

MACHINE = machine_of(parse_target("llvm -mcpu=core-avx2"), 2)
ENDINGS = (
    "y = Conv<pads=[1,1,1,1]>(x, w)",
    "c = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(c)",
    "c = Conv<pads=[1,1,1,1]>(x, w, b) d = Add(c, x) y = Tanh(d)",
)


def convolution(ending, size=10):
    return main_task(f"float[1,16,{size},{size}] x", ending, w=(16, 16, 3, 3), b=(16,))


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(ENDINGS, 2)))
def test_a_program_computes_the_right_answer_under_another_epilogue(before, after):
    source, target = convolution(before), convolution(after)
    space = Space(source, MACHINE, 0)
    programs = {each.variant: each for each in (space.sample().program for _ in range(40))}
    assert set(programs) == set(source.variants)
    for variant, steps in programs.values():
        moved = transplant(steps, source.variants[variant], target.variants[variant], MACHINE)
        assert error_of(target, Program(variant, moved)) < 2e-4


def test_other_sizes_other_variants_and_damaged_steps_do_not_fit():
    source, larger = convolution(ENDINGS[1]), convolution(ENDINGS[1], 12)
    variant, steps = (
        Space(source, MACHINE, 0).sample({"sketch": ("direct", "register tile")}).program
    )
    graph = source.variants[variant]
    assert transplant(steps, graph, graph, MACHINE) == steps
    assert transplant(steps, graph, larger.variants[variant], MACHINE) is None
    assert transplant(steps, graph, source.variants["winograd2"], MACHINE) is None
    assert transplant([["CA", 99]], graph, convolution(ENDINGS[0]).graph, MACHINE) is None


def test_ansors_programs_fit_the_convolutions_that_our_importer_makes(public_cpu):
    logs = [
        log
        for log in sorted(public_cpu.glob("measure_records/*/*.json"))
        if log.name.endswith(",1,7,7,512],llvm).json")
    ]
    loaded = LoadedLogs(logs)
    tasks = [
        task for task in built_in_tasks("resnet_18") if task.graph.output.shape == (1, 7, 7, 512)
    ]
    assert len(tasks) >= 3
    for task in tasks:
        program = loaded.programs_for(task, MACHINE)[0]
        assert "parallel" in str(loop_nest(task.graph, program.steps))
        assert error_of(task, program) < 2e-4
