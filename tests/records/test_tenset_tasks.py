import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import ProgramError, TensetError
from tenset.program.evaluate import evaluate
from tenset.program.graph import label
from tenset.records.graph_json import graph_from_json, graph_to_json
from tenset.records.tenset_tasks import network_key_of, read_tenset_tasks
from tenset.records.tvm_graph import graph_from_tvm_json

SAMPLE = Path(__file__).parent / "samples" / "tvm-0.19.task.pkl"


def test_a_pickled_graph_computes_what_tvm_described():
    task = read_tenset_tasks(SAMPLE)[0]
    x, w = (np.random.default_rng(0).random(shape, np.float32) for shape in ((6, 8), (12, 8)))
    dense = x @ w.T
    expected = np.where(np.arange(6)[:, None] > 3, dense, 0.5)
    expected[:, 2:] += np.exp(dense[:, :-2] / 2)
    np.testing.assert_allclose(evaluate(task.graph, [x, w]), expected, rtol=1e-5)
    assert task.calls == 3
    assert [stage.is_weight for stage in task.graph.inputs] == [False, True]
    assert task.graph.main_stage.reduce_axes[0].name == "k_o"
    assert [stage.name for stage in task.graph.stages] == [
        "placeholder",
        "placeholder#2",
        "dense",
        "const",
        "scale",
        "scale#2",
    ]


def test_an_unsupported_computation_costs_only_its_task():
    supported, quantized = read_tenset_tasks(SAMPLE)
    assert supported.graph.output.shape == (6, 12)
    with pytest.raises(ProgramError, match="int8"):
        _ = quantized.graph


def test_a_pickle_that_names_other_code_is_refused_and_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    (tmp_path / "x.task.pkl").write_bytes(pickle.dumps(([Marker()], [1])))
    with pytest.raises(TensetError, match=r"x\.task\.pkl.*open"):
        read_tenset_tasks(tmp_path / "x.task.pkl")
    assert not (tmp_path / "marker").exists()


def test_all_tasks_is_a_list_without_weights(tmp_path):
    # Keep the pickled pair's first member: pop the weights, in place of making the tuple.
    head, pair, _ = SAMPLE.read_bytes().rpartition(pickle.TUPLE2 + pickle.MEMOIZE)
    assert pair
    (tmp_path / "all_tasks.pkl").write_bytes(head + pickle.POP + pickle.MEMOIZE + pickle.STOP)
    assert [task.calls for task in read_tenset_tasks(tmp_path / "all_tasks.pkl")] == [1, 1]


def test_a_name_gives_the_network():
    key = network_key_of(Path("((resnet_50,[(4,3,240,240)]),llvm).task.pkl"))
    assert key == ("resnet_50", (4, 3, 240, 240), "llvm")
    assert network_key_of(Path("all_tasks.pkl")) is None


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data())
def test_a_damaged_graph_converts_or_is_refused(data):
    document = json.loads(read_tenset_tasks(SAMPLE)[0].tensors)
    fields = data.draw(st.sampled_from([n["attrs"] for n in document["nodes"] if n.get("attrs")]))
    fields[data.draw(st.sampled_from(sorted(fields)))] = str(
        data.draw(st.integers(-1, len(document["nodes"])))
    )
    try:
        graph = graph_from_tvm_json(json.dumps(document))
    except ProgramError:
        return
    assert graph.output.body is not None


def test_public_graphs_have_ansors_stage_order_and_survive_json(shared, public_cpu):
    graphs = {
        task.key: task.graph
        for path in (public_cpu / "network_info").iterdir()
        for task in read_tenset_tasks(path)
    }
    with lzma.open(shared / "reference" / "loop_nests.jsonl.xz") as file:
        for row in map(json.loads, file):
            names = [
                stage["name"].removesuffix(".repl")
                for stage in row["stages"]
                if not stage["name"].endswith((".local", ".rf"))
            ]
            assert names == [label(s.name) for s in graphs[row["record"]["i"][0][0]].stages]
    for graph in graphs.values():
        assert graph_from_json(json.loads(json.dumps(graph_to_json(graph)))) == graph
