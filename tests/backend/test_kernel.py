from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.program.expression import all_of, apply
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.task import DIRECT, Program, Task
from tenset.search.writer import Writer
from tests.backend.running import error_of

image, taps = placeholder("image", (11, 5)), placeholder("taps", (3, 5, 13), is_weight=True)
pad = compute(
    "pad",
    (13, 5),
    lambda w, c: apply("if", all_of(apply("le", 1, w), apply("lt", w, 12)), image(w - 1, c), 0.0),
)
conv = compute("conv", (11, 13), lambda w, f, k, c: pad(w + k, c) * taps(k, c, f), over=(3, 5))
relu = compute("relu", (11, 13), lambda w, f: apply("max", conv(w, f), 0.0))
CONV = ComputeGraph.of([image, taps, pad, conv, relu], ["image", "taps", "relu"])


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.data())
def test_any_loop_transformations_keep_the_answer(data):
    writer = Writer(CONV)

    def pick(options):
        return data.draw(st.sampled_from(options))

    for stage, host in (("relu", None), ("conv", "relu"), ("pad", "conv")):
        if stage == "pad" and pick([False, True]):
            writer.inline(stage)
            continue
        if stage != "conv" and pick([False, True]):
            writer.fuse(stage, writer.loops(stage))
        for loop in writer.loops(stage):
            if lengths := data.draw(st.lists(st.integers(1, 9), max_size=2)):
                shifts = stage != "conv" and pick([False, True])
                (writer.tile if shifts else writer.split)(stage, loop, 97, *lengths)
        writer.reorder(stage, data.draw(st.permutations(writer.loops(stage))))
        loops = writer.loops(stage)
        for annotate, loop in (
            (writer.unroll, pick(loops)),
            (writer.parallel, loops[0]),
            (writer.vectorize, loops[-1]),
        ):
            if pick([False, True]):
                annotate(stage, loop)
        if host and pick([False, True, True]):
            writer.compute_at(stage, host, pick(writer.loops(host)))
    # With the lower limit the convolution is a long sum, whose totals are on the stack or the heap.
    limits = {"LONG_SUM": pick([8, 99]), "_SHORT_SUM": pick([2, 6]), "_STACK_BYTES": pick([0, 999])}
    with mock.patch.multiple("tenset.backend.long_sums", **limits):
        assert error_of(Task("conv", {DIRECT: CONV}), Program(DIRECT, writer.steps)) < 1e-6


def test_programs_that_ansor_sampled_give_the_right_numbers(reference_nests):
    """Winograd with a residual takes the longest to build. tests/cli/test_collecting.py has one."""
    cheapest = {}
    for graph, steps, stages in sorted(reference_nests, key=lambda row: -row[0].flops):
        cheapest[tuple(stage["name"] for stage in stages if stage["loops"])] = graph, steps
    errors = [
        error_of(Task("", {DIRECT: graph}), Program(DIRECT, steps))
        for graph, steps in cheapest.values()
        if graph.flops < 3e8 and not {"bgemm", "T_add#2"} <= graph.by_name.keys()
    ]
    assert len(errors) > 25 and max(errors) < 1e-4


def test_a_stage_too_large_for_the_stack_lives_on_the_heap():
    x = placeholder("x", (2, 3 << 20))
    double = compute("double", x.shape, lambda i, j: x(i, j) * 2.0)
    y = compute("y", x.shape, lambda i, j: double(i, j) + 1.0)
    task = Task("", {DIRECT: ComputeGraph.of([x, double, y], ["x", "y"])})
    assert error_of(task, Program(DIRECT, [["CA", 1, 2, 0], ["AN", 2, 0, 3]])) < 1e-6
