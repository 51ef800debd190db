"""A small executable whose kernels are C, so that a test can see what the runtime does with them.

It computes `y = exp(table[ids] + x)` and, if asked, `tasks`: how many shares its parallel loop had.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tenset.backend.executable import Call, Executable, Kernel, Place
from tenset.program.target import parse_target
from tenset.runtime.ports import Port

VOCABULARY = 10
OUT_OF_RANGE = "input 'ids' has an index outside 0 to 9"
IDS = np.array([3, 0, 9, 3])
X = np.linspace(-1, 1, 32, dtype="float32").reshape(4, 8)

_PRELUDE = """
#define _GNU_SOURCE
#include <math.h>
#include <sched.h>
#include <stdint.h>
typedef struct { void *barrier; int32_t tasks; } Group;
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(int (*)(int, Group *, void *), void *, int);
"""
_SOURCES = {
    "check": """
    int check(int64_t *ids, int32_t *is_bad, void *scratch) {
      *is_bad = 0;
      for (int i = 0; i < 4; i++) *is_bad |= ids[i] < 0 || ids[i] > 9;
      return 0;
    }""",
    "embed": """
    static int share(int task, Group *group, void *closure) {
      void **arguments = closure;
      int64_t *ids = arguments[0];
      float *table = arguments[1], *x = arguments[2], *sum = arguments[3];
      volatile float stack[500000];  /* nearly the 2 MB that a kernel may take */
      for (int i = 0; i < 500000; i += 1000) stack[i] = 0;
      for (int i = task; i < 32; i += group->tasks)
        sum[i] = table[ids[i / 8] * 8 + i % 8] + x[i] + stack[0];
      return 0;
    }
    int embed(void *ids, void *table, void *x, void *sum, void *scratch) {
      return __TVMBackendParallelLaunch(share, (void *[]){ids, table, x, sum}, 0);
    }""",
    "exponential": """
    int exponential(float *x, float *y, void *scratch) {
      for (int i = 0; i < 32; i++) y[i] = expf(x[i]);
      return 0;
    }""",
    "count": """
    static int share(int task, Group *group, void *total) {
      __atomic_fetch_add((int32_t *)total, 1, __ATOMIC_SEQ_CST);
      return 0;
    }
    int count(int32_t *total, void *scratch) {
      *total = 0;
      return __TVMBackendParallelLaunch(share, total, 0);
    }""",
    # Neither of two shares ends before both have begun, so they are two threads'.
    "places": """
    typedef struct { cpu_set_t *places; _Atomic int begun; } Meeting;
    static int share(int task, Group *group, void *closure) {
      Meeting *meeting = closure;
      for (meeting->begun++; meeting->begun < group->tasks;) sched_yield();
      return sched_getaffinity(0, sizeof(cpu_set_t), meeting->places + task);
    }
    int places(cpu_set_t *two, void *scratch) {
      two[1] = (cpu_set_t){0};
      return __TVMBackendParallelLaunch(share, &(Meeting){two}, 0);
    }""",
}


@functools.cache
def kernel(symbol):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O1", "-fPIC", "-c", "-xc", "-", "-o", f"{folder}/kernel.o"]
        subprocess.run(command, input=_PRELUDE + _SOURCES[symbol], text=True, check=True)
        return Kernel(symbol, Path(folder, "kernel.o").read_bytes(), 0)


def table(seed=0):
    return np.random.default_rng(seed).standard_normal((VOCABULARY, 8), "float32")


def expected(ids=IDS, x=X, seed=0):
    return np.exp(table(seed)[ids] + x)


def executable(seed=0, target="llvm", counts_tasks=False, table_at=64):
    ids, x, y = Place("input", 0), Place("input", 1), Place("output", 0)
    flag, total, scratch = (Place("arena", offset) for offset in (0, 64, 192))
    calls = [
        Call("check ids", kernel("check"), (ids, flag, scratch), OUT_OF_RANGE),
        Call("embed", kernel("embed"), (ids, Place("weights", table_at), x, total, scratch)),
        Call("exp", kernel("exponential"), (total, y, scratch)),
    ]
    outputs = [Port("y", (4, 8), "float32")]
    if counts_tasks:
        calls.append(Call("count", kernel("count"), (Place("output", 1), scratch)))
        outputs.append(Port("tasks", (), "int32"))
    inputs = (Port("ids", (4,), "int64"), Port("x", (4, 8), "float32"))
    weights = [(table_at, table(seed))]
    return Executable(
        parse_target(target),
        inputs,
        tuple(outputs),
        tuple(calls),
        weights,
        table_at + 320,
        192,
        {"ids": VOCABULARY},
    )


def onnx_model(seed=0):
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "ids"], ["rows"]),
            helper.make_node("Add", ["rows", "x"], ["sum"]),
            helper.make_node("Exp", ["sum"], ["y"]),
        ],
        "toy",
        [value("ids", TensorProto.INT64, [4]), value("x", TensorProto.FLOAT, [4, 8])],
        [value("y", TensorProto.FLOAT, [4, 8])],
        [numpy_helper.from_array(table(seed), "table")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
