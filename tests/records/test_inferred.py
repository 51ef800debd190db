"""samples/relay holds the tasks of one small network of our own in three layouts, as TVM 0.19
extracted them, and five programs for each that its Ansor sampled."""

import json
import lzma
import math
import tarfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.program.evaluate import evaluate
from tenset.program.nest import loop_nest
from tenset.records import catalog as catalog_module
from tenset.records.catalog import Catalog, catalog_for
from tenset.records.inferred import infer_graph
from tenset.records.inferred_steps import fits
from tenset.records.record import append_records, read_records
from tenset.records.relay.candidates import candidates
from tenset.records.tenset_tasks import read_tenset_tasks

SAMPLES = Path(__file__).parent / "samples" / "relay"


def loops_of(graph, steps):
    """The nest without its names, which differ between versions of TVM."""
    return [
        (
            each.placement,
            each.parent and each.parent[1],
            [(x.extent, x.annotation) for x in each.loops],
        )
        for each in loop_nest(graph, steps).statements
        if each.value
    ]


def by_key(log):
    records = defaultdict(list)
    for record in read_records(log):
        records[record.key].append(record)
    return records


def shapes_of(key):
    return json.loads(key)[1:]


@pytest.fixture(scope="module")
def convolution():
    records = by_key(SAMPLES / "nhwc.json.xz")
    return next(each for key, each in records.items() if "[7, 7, 3, 32]" in key)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("layout", ["nhwc", "nchwc", "nchw"])
def test_nests_equal_those_of_the_real_tasks(layout, is_flat, tmp_path):
    (tmp_path / "tasks.pkl").write_bytes(
        lzma.decompress((SAMPLES / f"{layout}.pkl.xz").read_bytes())
    )
    records = by_key(SAMPLES / f"{layout}.json.xz")
    unequal = []
    for task in read_tenset_tasks(tmp_path / "tasks.pkl"):
        shapes, programs = shapes_of(task.key), [record.steps for record in records[task.key]]
        numbers = [size for shape in shapes for size in shape]
        graph = infer_graph(json.dumps(["0", *(numbers if is_flat else shapes)]), programs)
        assert len(graph.stages) == len(task.graph.stages)
        if any(loops_of(graph, steps) != loops_of(task.graph, steps) for steps in programs):
            unequal.append(task)
    # The network's one dilated convolution, whose padding is taken for a plain one's.
    assert [math.prod(shapes_of(task.key)[1]) for task in unequal] == [3 * 3 * 48 * 48]


def test_public_tasks_with_scrambled_hashes(public_cpu, tmp_path):
    logs = sorted((public_cpu / "measure_records" / "x86-24core").iterdir())[::4]
    filed, log = catalog_for(logs), tmp_path / "log.json"
    pairs = [
        (filed.find(source, record.key), record._replace(key=json.dumps([f"{n:032x}", *shapes])))
        for n, source in enumerate(logs)
        for record in islice(read_records(source), 6)
        for shapes in [shapes_of(record.key)]
    ]
    append_records(log, [record for _, record in pairs])
    bare = Catalog()
    assert len(pairs) > 200
    for real, record in pairs[::3]:
        inferred = bare.find(log, record.key)
        assert inferred.is_inferred
        assert not real.is_inferred
        if len(inferred.graph.stages) == len(real.graph.stages):
            assert loops_of(inferred.graph, record.steps) == loops_of(real.graph, record.steps)
        else:  # a later TVM wrote them for a shorter epilogue, and they miss the file's output
            assert loop_nest(real.graph, record.steps).statements[-1].loops[0].annotation == 0


def test_published_logs_load(shared, tmp_path):
    with tarfile.open(shared / "public" / "logs.tar.xz") as archive:
        archive.extractall(tmp_path)
    for name in ("sandbox-resnet18-nchw", "familyseer-roberta-avx512", "bennu-matmul"):
        log, catalog = next(tmp_path.rglob(f"{name}.json")), Catalog()
        for key, records in by_key(log).items():
            assert fits(catalog.find(log, key).graph, records[-1].steps)


def test_a_few_damaged_records_do_not_sink_a_task(convolution):
    key, programs = convolution[0].key, [record.steps for record in convolution]
    damaged = [programs[0][:3], [["SP", 3, 0, 999, [1], 1], *programs[1]], [["XX"]]]
    assert infer_graph(key, damaged + programs) == infer_graph(key, programs) is not None


def test_shapes_that_the_steps_contradict_are_refused(convolution):
    programs = [record.steps for record in convolution]
    assert infer_graph(convolution[0].key.replace(" 32]", " 64]"), programs) is None
    assert infer_graph('["0123"]', programs) is None


def test_a_function_is_inferred_only_as_its_arguments_state_it():
    extents = [1, 4, 4, 16, 3, 3, 8]
    steps = [["SP", 3, 2 * axis, extent, [1], 1] for axis, extent in enumerate(extents)]
    programs = [[*steps, ["CI", 1]]]
    graph = infer_graph('["conv", 1, 8, 8, 8, 16, 3, 2, 1]', programs)
    assert [stage.shape for stage in graph.stages[1:3]] == [(1, 10, 10, 8), (3, 3, 8, 16)]
    assert infer_graph('["conv", 1, 8, 8, 8, 16, 3, 2, 2, 2]', programs) is None  # dilated


def test_each_log_is_read_once_and_has_its_own_graphs(tmp_path, monkeypatch):
    dense = [["SP", 2, 0, 4, [2], 1], ["SP", 2, 2, 8, [2], 1], ["SP", 2, 4, 16, [4], 1]]
    record = next(read_records(SAMPLES / "nhwc.json.xz"))
    record = record._replace(key='["0", [4, 16], [8, 16], [4, 8]]', steps=dense)
    other = record._replace(key='["matmul", 4, 16, 8, "float32"]')
    plain, with_relu = tmp_path / "plain.json", tmp_path / "relu.json"
    append_records(plain, [record, other])
    append_records(with_relu, [record._replace(steps=[*dense, ["AN", 3, 0, 3]])])
    reads, sample = [], catalog_module.sample_lines
    monkeypatch.setattr(
        catalog_module, "sample_lines", lambda log, known: reads.append(log) or sample(log, known)
    )
    catalog = Catalog()
    assert len(catalog.find(plain, record.key).graph.stages) == 3
    assert len(catalog.find(with_relu, record.key).graph.stages) == 4
    assert catalog.find(plain, other.key).graph.inputs[1].shape == (16, 8)
    assert catalog.find(plain, '["absent"]') is None
    assert reads == [plain, with_relu]
    assert Catalog(infers=False).find(plain, record.key) is None


def test_winograd_computes_a_convolution():
    shapes = [(1, 6, 6, 2), (6, 6, 3, 2), (1, 6, 6, 3)]
    graph = next(candidates(shapes, "PEEIRPRIRE", ()))
    random = np.random.default_rng(0)
    data, taps = random.random(shapes[0], np.float32), random.random((3, 3, 3, 2))
    points = np.array([0, -1, 1, 0.5, -2])
    scales = np.abs(np.prod(points[:, None] - points + np.eye(5), axis=1)[:1])
    scales = np.append(scales, np.prod(points[:, None] - points + np.eye(5), axis=1)[1:])
    g = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    weight = np.einsum("ia,jb,abfc->ijfc", g, g, taps).astype(np.float32)
    padded = np.pad(data[0], ((1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    expected = np.einsum("hwcab,abfc->hwf", windows, taps)
    np.testing.assert_allclose(evaluate(graph, [data, weight])[0], expected, atol=1e-3)


_JUNK = st.one_of(st.integers(-1, 9), st.sampled_from([None, "x", [], [1], 2.5, 1 << 40]))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_damaged_keys_and_steps_give_a_graph_that_fits_or_none(data):
    layout = data.draw(st.sampled_from(["nhwc", "nchwc", "nchw"]))
    records = list(read_records(SAMPLES / f"{layout}.json.xz"))
    record = records[data.draw(st.integers(0, len(records) - 1))]
    key = json.loads(record.key)
    victim = data.draw(st.sampled_from(key[1:] + record.steps))
    victim[data.draw(st.integers(0, len(victim) - 1))] = data.draw(_JUNK)
    graph = infer_graph(json.dumps(key), [record.steps])
    assert graph is None or loop_nest(graph, record.steps).statements
