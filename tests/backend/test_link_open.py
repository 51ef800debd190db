import subprocess
from dataclasses import replace

import numpy as np
import pytest

import tenset
from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Kernel
from tenset.backend.family import Family, Version
from tenset.backend.link_open import link_open
from tenset.backend.targets import host_target
from tenset.frontend.network import Network, Node
from tenset.measure.jit import run_in_process
from tenset.measure.threads import configure_threads
from tenset.program.dtype import INT64
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.size import (
    Symbol,
    at_most,
    below,
    broadcast,
    equal,
    greatest,
    least,
    size_of,
    value_of,
)
from tenset.runtime.ports import Port
from tests.runtime.open_networks import executable_of, network_of

# It reports its own number, its parallel loop's shares and its parameter, and fills its scratch.
REPORTER = """
#include <stdint.h>
#include <string.h>
extern int (*__TVMBackendParallelLaunch)(int (*)(int, void *, void *), void *, int);
static int share(int task, void *group, void *total) {
  __atomic_fetch_add((int64_t *)total, 1, __ATOMIC_SEQ_CST);
  return 0;
}
int NAME(void *x, int64_t *report, void *scratch, const int64_t *parameters) {
  memcpy(report, (int64_t[]){NUMBER, 0, *parameters}, 24);
  if (NUMBER == 1) memset(scratch, 1, *parameters * 1000);
  return __TVMBackendParallelLaunch(share, report + 1, 0);
}
"""
N, M = size_of(Symbol(0, "n")), size_of(Symbol(1, "m"))
SIZES = [
    (N - 7 * M) // 3,
    (N * N - 5) // (M - 1),
    least(N, 2 * M, 9) - greatest(N - 4, M),
    below(N, M) + 2 * equal(N, M + 1),
    broadcast(N, M) * M,
]


def reporter(graph, number, folder, scratch_bytes=0):
    name, path = f"version_{number}", folder / f"{number}.o"
    command = ["cc", "-fPIC", "-c", "-xc", "-", f"-DNAME={name}", f"-DNUMBER={number}", "-o", path]
    subprocess.run(command, input=REPORTER, text=True, check=True)
    return CompiledKernel(Kernel(name, path.read_bytes(), scratch_bytes), graph, (None,))


def reporting_graph(*shape):
    x = placeholder("x", shape, INT64)
    report = compute("report", (3,), lambda at: x(*[at] * len(shape)))
    return ComputeGraph.of((x, report), ["x", "report"])


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """A function of n and m. The first report is on n, and each other one on one of `SIZES`."""
    folder = tmp_path_factory.mktemp("versions")
    chosen, plain = reporting_graph(N, N), reporting_graph(3)
    versions = (
        Version(reporter(chosen, 0, folder), at_most(4, N), (8,)),
        Version(reporter(chosen, 1, folder, 1000 * N), at_most(4, N), (128,)),
        Version(last_resort := reporter(chosen, 2, folder)),
    )
    families = {
        chosen: Family("chosen", versions, (N,), at_most(100, N)),
        plain: Family("plain", (Version(replace(last_resort, graph=plain)),)),
    }
    nodes = [
        Node(plain if at else chosen, ("x", f"y{at}"), sizes=(size,))
        for at, size in enumerate([N, *SIZES])
    ]
    outputs = tuple(Port(node.buffers[1], (3,), "int64") for node in nodes)
    inputs = (Port("x", (N, M, 0), "int64"),)
    network = Network(inputs, outputs, tuple(nodes), {}, results=tuple(p.name for p in outputs))
    run = run_in_process(link_open(network, families, host_target()))
    run.library._most_threads = 2
    return lambda n, m=1: np.stack(run([np.empty((n, m, 0), "int64")])).tolist()


def test_a_call_takes_the_nearest_version_that_is_right_and_shares_only_enough_work(reports):
    configure_threads(2)
    expected = {0: (2, 1), 3: (2, 1), 4: (0, 1), 31: (0, 1), 33: (1, 1), 9001: (1, 2), 99: (1, 1)}
    assert {n: tuple(reports(n)[0][:2]) for n in expected} == expected


def test_sizes_have_the_values_that_the_interpreter_gives_them(reports):
    for n in (0, 1, 2, 5, 23):
        for m in (0, 1, 4, 5):
            values = [report[2] for report in reports(n, m)[1:]]
            assert values == [value_of(size, {0: n, 1: m}) for size in SIZES]


def test_a_tensor_of_too_many_elements_is_refused(reports):
    with pytest.raises(tenset.TensetError, match="over 2,147,483,647 elements"):
        reports(46341)


def test_equal_weights_are_stored_once_for_each_layout():
    def weights_bytes(other_last):
        values = ", ".join(map(str, range(1023)))
        network = network_of(f"""
            g (float[n, 1024] x) => (float[n, 1024] y, float[n, 1024] z, float[1024] w)
                <float[1024] a = {{{values}, 0}}, float[1024] b = {{{values}, {other_last}}}> {{
              y = Add(x, a)
              z = Add(x, b)
              w = Identity(a)
            }}""")
        return executable_of(network).weights_bytes

    assert (weights_bytes(0), weights_bytes(1)) == (4096, 8192)
