"""Whatever config a tuner names must compile, and compute what the unscheduled graph does."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tenset.program.evaluate import evaluate
from tenset.program.operators.blocked import Layout, from_blocks, to_blocks
from tenset.templates.built_in import template_for, workload_of
from tenset.templates.config_log import read_configs
from tenset.templates.layouts import transform
from tenset.tuning.imported import built_in_tasks
from tests.backend.running import error_of
from tests.models_for_tests import main_task
from tests.search.test_rules import CASES, MACHINES

TEMPLATES = {
    "3x3 with prime sizes": "conv2d_NCHWc.x86",
    "5x5": "conv2d_NCHWc.x86",
    "1x1 after a prologue": "conv2d_NCHWc.x86",
    "strided and dilated": "conv2d_NCHWc.x86",
    "residual": "conv2d_NCHWc.x86",
    "depthwise": "depthwise_conv2d_NCHWc.x86",
    "even depthwise": "depthwise_conv2d_NCHWc.x86",
    "dense": "dense_pack.x86",
    "dense with rows": "dense_pack.x86",
    "batched matmul": "batch_matmul.x86",
}
ALL_CASES = CASES | {
    "residual": (
        "float[1,12,6,9] x, float[1,24,6,9] z",
        "c = Conv<pads=[1,1,1,1]>(x, w, b) y = Add(c, z)",
        {"w": (24, 12, 3, 3), "b": (24,)},
    ),
    "even depthwise": (
        "float[2,24,8,8] x",
        "y = Conv<group=24, pads=[1,1,1,1]>(x, w, b)",
        {"w": (24, 1, 3, 3), "b": (24,)},
    ),
    "dense with rows": ("float[22,36] x", "m = MatMul(x, w) y = Relu(m)", {"w": (36, 50)}),
}


@pytest.mark.parametrize("case", ALL_CASES)
def test_sampled_configs_compute_the_task(case):
    inputs, body, weights = ALL_CASES[case]
    task, generator = main_task(inputs, body, **weights), random.Random(0)
    template = template_for(task, MACHINES[0])
    assert case not in TEMPLATES or template.name == TEMPLATES[case]
    assert template is None or "pool" not in case
    for _ in range(8 if template else 0):
        number = generator.randrange(template.space.size)
        program, graph = template.instantiate(number)
        with_variant = replace(task, variants={**task.variants, program.variant: graph})
        assert error_of(with_variant, program) < 5e-5, template.space.values(number)


@pytest.mark.parametrize(("source", "target"), [(None, 4), (6, None), (4, 6), (3, 6)])
def test_a_transform_moves_each_value_to_its_place(source, target):
    plain = np.arange(2 * 5 * 12, dtype=np.float32).reshape(2, 5, 12)
    layouts = [block and Layout(2, 12, block) for block in (source, target)]
    graph = transform(plain.size, "float32", *layouts)
    given, wanted = (to_blocks(plain, layout) if layout else plain for layout in layouts)
    assert (evaluate(graph, [given.reshape(graph.inputs[0].shape)]).ravel() == wanted.ravel()).all()
    assert (
        from_blocks(to_blocks(plain, Layout(2, 12, 4)), Layout(2, 12, 4)).ravel() == plain.ravel()
    ).all()
    assert to_blocks(plain, Layout(2, 12, 4))[1, 2, 3, 1] == plain[1, 3, 9]


def test_the_public_resnet_logs_configs_fit(public_logs):
    records = list(read_configs(public_logs / "autotvm" / "resnet_50-B1-float32.graph.log"))
    templates = [
        template_for(task, MACHINES[0]) for task in built_in_tasks("resnet_50", (1, 3, 224, 224))
    ]
    spaces = {workload_of(each.name, each.args): each.space for each in templates if each}
    known = [(spaces.get(workload_of(each.template, each.args)), each) for each in records]
    fitting = [
        (space, each) for space, each in known if space and space.find(each.knobs, 0) is not None
    ]
    assert len(fitting) >= 0.8 * len(records)
    for space, record in fitting:
        values = space.values(space.find(record.knobs, 0))
        assert all(
            values[name][-1] == value[-1] for name, kind, value in record.knobs if kind == "sp"
        )
