"""A program goes to the same computation at another size by its sketch's choices."""

import pytest

from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.program.machine import machine_of
from tenset.program.nest import loop_nest
from tenset.program.operators.contraction import contraction_of
from tenset.program.operators.variants import task_of
from tenset.program.target import parse_target
from tenset.search.resize import kind_of, resized
from tenset.search.space import Space

MACHINE = machine_of(parse_target("llvm -mcpu=skylake-avx512"), 2)


@pytest.fixture(scope="module")
def pairs():
    """Tasks of convolutions and of a transformer's layer, at batch 1 and at batch 8."""
    found = []
    for name in ("resnet_18", "bert_tiny"):
        small, large = (import_network(zoo.build(name, size), name).nodes for size in (1, 8))
        by_kind = {kind_of(node.graph): node.graph for node in large}
        graphs = {kind_of(node.graph): node.graph for node in small}
        products = [kind for kind, graph in graphs.items() if contraction_of(graph.main_stage)]
        assert set(products) <= set(by_kind)
        found += [(task_of(graphs[kind]), task_of(by_kind[kind])) for kind in products[:5]]
    return found


def test_a_programs_own_size_gives_it_back(pairs):
    same = 0
    for task, _ in pairs:
        program = Space(task, MACHINE, 1).sample().program
        same += program == resized(
            program, task.variants[program.variant], MACHINE, Space(task, MACHINE, 2)
        )
    assert same >= 0.8 * len(pairs)


def test_another_batch_keeps_the_variant_and_the_width_of_the_tile(pairs):
    def width(task, program):
        nest = loop_nest(*task.paired(program))
        return (
            max(
                nest.statements,
                key=lambda each: each.stage.iterations * bool(each.stage.reduce_axes),
            )
            .loops[-1]
            .extent
        )

    for small, large in pairs:
        program = Space(small, MACHINE, 3).sample().program
        carried = resized(
            program, small.variants[program.variant], MACHINE, Space(large, MACHINE, 0)
        )
        assert (carried.variant, width(large, carried)) == (program.variant, width(small, program))
