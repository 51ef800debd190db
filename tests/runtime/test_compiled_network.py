"""The runtime on TVM's own object code: every way to run a network gives ONNX Runtime's answers."""

import numpy as np
import pytest
import tvm

import tenset
from tenset.backend.export import export
from tenset.backend.kernel import compile_kernel
from tenset.backend.link import link
from tenset.backend.targets import host_target
from tenset.frontend.importer import import_network
from tenset.measure.jit import run_in_process
from tenset.measure.reference import example_inputs, open_reference, relative_error
from tenset.measure.threads import ensure_threads_configured
from tenset.program.steps import Annotation
from tests.runtime import toy


def build(model):
    network = import_network(model, "model")
    compiled = {}
    for graph in (node.graph for node in network.nodes):
        steps = [["AN", len(graph.stages) - 1, 0, Annotation.PARALLEL]] * (graph.output.size > 1)
        compiled[graph.digest] = compile_kernel(graph, steps, host_target())
    return link(network, compiled, {digest: digest for digest in compiled}, host_target())


def test_in_process_exported_and_under_tvm_all_match_the_reference(tmp_path):
    executable = build(toy.onnx_model())
    assert any(b"ParallelLaunch" in call.kernel.object_code for call in executable.calls)
    export(executable, tmp_path / "model.so")
    library = tenset.load(tmp_path / "model.so", threads=3)
    main = tvm.runtime.load_module(str(tmp_path / "model.so"))["main"]
    in_process = run_in_process(executable)
    ensure_threads_configured()

    def under_tvm(ids, x):
        y = np.empty_like(x)
        main(ids, x, y)
        return y

    ids, x = example_inputs(executable.inputs, None, 0, {"ids": toy.VOCABULARY})
    expected = open_reference(toy.onnx_model(), 1, "toy")([ids, x])
    for run in (library, under_tvm, lambda *inputs: in_process(inputs)[0]):
        assert relative_error([run(ids, x)], expected) < 1e-5
        with pytest.raises((tenset.TensetError, RuntimeError), match="ids"):
            run(ids + 10**9, x)
