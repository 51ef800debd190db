import copy
import pickle

import numpy as np
import pytest
from tvm import te

import tenset

A, B = te.placeholder((10, 12), name="A"), te.placeholder((12, 14), name="B")
K = te.reduce_axis((0, 12), name="k")
S = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="S")
C = te.compute((10, 14), lambda i, j: te.sum(S[i, K] * B[K, j], axis=K), name="C")
D = te.compute(C.shape, lambda i, j: C[i, j] + 1, name="D")
TASK = tenset.register([A, B, D], weights=[B])
ARRAYS = [np.random.default_rng(0).random(shape, np.float32) for shape in TASK.inputs.values()]
EXPECTED = 2 * ARRAYS[0] @ ARRAYS[1] + 1


def uneven_tiles(p):
    i0, _, _ = p.split(D, "i", np.array([2, 2]))
    p.parallel(D, i0)
    _, j1 = p.split(D, "j", 4)
    p.pragma(D, j1, "shift_tail")
    p.vectorize(D, j1)
    p.compute_at(C, D, i0)
    p.compute_at(S, C, "i")
    return "parallel i.0 in 3:\n  for i in 4:\n    for j in 12:\n      S = ..."


def followed_splits(p):
    p.split(C, "j", [1, 7])
    p.follow_split(D, "j", 0, 1)
    p.follow_fused_split(D, "i", [0], 1)
    p.split(S, 0, 2, inner_to_outer=False)
    assert "for i.0 in 2:\n  for i.1 in 5:" in str(p)
    return "for i.1 in 7:\n    for j.0 in 2:\n      for j.1 in 7:\n        D = ..."


def caches(p):
    local = p.cache_write(C)
    p.compute_at(local, C, "j")
    p.compute_at(p.cache_read(B, "shared", [local]), local, "k")
    p.compute_inline(S)
    p.storage_align(local, "k", 8, 1)
    p.pragma(C, "i", "auto_unroll_max_step$16")
    return "for k in 12:\n      B.shared = ...\n      C.local += ..."


def partial_sums(p):
    _, k1 = p.split(C, "k", 5)
    partial = p.rfactor(C, k1, 2)
    p.unroll(partial, "k_i")
    p.fuse("C.repl", [0, 1])
    p.compute_inline(S)
    p.compute_root(S)
    return "unroll k_i in 5:\n      for k_o in 3:\n        C.rf += ..."


@pytest.mark.parametrize("schedule", [uneven_tiles, followed_splits, caches, partial_sums])
def test_steps_change_the_loops_and_not_the_answer(schedule):
    program = tenset.Program(TASK)
    assert schedule(program) in str(program)
    np.testing.assert_allclose(program(*ARRAYS), EXPECTED, rtol=1e-5)


@pytest.mark.parametrize(
    ("verb", "arguments", "words"),
    [
        ("split", ("E", "i", 2), "no stage 'E'; the stages are"),
        ("split", (te.placeholder((1,), name="C"), "i", 2), "no stage for this tensor"),
        ("split", (C, "i", 2), r"no loop 'i'; its loops are \['i.0'"),
        ("split", (C, 9, 2), "from 0 to 3"),
        ("split", (C, "j", 0), "at least 1"),
        ("split", (C, "j", 2.5), "whole number"),
        ("split", (C, "j", []), "must be positive"),
        ("split", (A, 0, 2), "A is an input"),
        ("split", (S, "i", 2), "S is inlined"),
        ("split", (C, "i.1", 2), "already unrolled"),
        ("follow_split", (D, "i", 1, 1), "not a split"),
        ("reorder", (C, ["j", "k"]), "each of these loops once"),
        ("fuse", (C, ["i.0", "j"]), "neighbouring"),
        ("fuse", (C, ["j", "k"]), "of its kind"),
        ("parallel", (C, "k"), "rfactor"),
        ("vectorize", (C, "j"), "innermost"),
        ("bind", (C, "j", "warp"), "no thread 'warp'"),
        ("pragma", (C, "j", "fast"), "no pragma 'fast'"),
        ("pragma", (C, "i.1", "shift_tail"), "no reduction"),
        ("compute_at", (C, C, "j"), "C does not read C"),
        ("compute_inline", (D,), "stays at the root"),
        ("compute_inline", (C,), "reduction cannot be inlined"),
        ("cache_write", (C,), "call it first"),
        ("cache_read", (A, "local", [D]), "does not read"),
        ("rfactor", (C, "j", 0), "a reduction's loop"),
    ],
)
def test_misuse_is_named_and_changes_nothing(verb, arguments, words):
    program = tenset.Program(TASK)
    program.unroll(C, program.split(C, "i", 2)[1])
    program.compute_inline(S)
    before = program.steps, str(program)
    with pytest.raises(tenset.TensetError, match=words):
        getattr(program, verb)(*arguments)
    assert (program.steps, str(program)) == before


def test_a_function_keeps_its_own_weights_and_checks_its_inputs():
    a, b = ARRAYS[0], ARRAYS[1].copy()
    function = tenset.Program(TASK).compile({"B": b}, threads=1)
    b[:] = 0
    np.testing.assert_allclose(function(A=np.asfortranarray(a)), EXPECTED, rtol=1e-5)
    for arrays, words in [([a.T], "shape"), ([a.astype(float)], "float64"), ([], "missing")]:
        with pytest.raises(tenset.TensetError, match=words):
            function(*arrays)
    with pytest.raises(tenset.TensetError, match="no input 'W'"):
        tenset.Program(TASK).compile({"W": b})


def test_a_copy_goes_its_own_way_and_a_gpu_program_has_no_assembly():
    program = tenset.Program(TASK)
    program(*ARRAYS)
    branch = copy.copy(program)
    branch.bind(D, "i", "blockIdx.x")
    assert (program.steps, branch.steps) == ((), (("AN", 4, 0, 5),))
    with pytest.raises(tenset.TensetError, match="GPU threads"):
        branch.assembly()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(program))(*ARRAYS), EXPECTED, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task": [A, B, D]}, "not a task"),
        ({"trials": -1}, "trials must be"),
        ({"threads": 10**6}, "threads must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"log": "missing/log.json"}, "cannot be written"),
        ({"log": "log.json.gz"}, "compressed"),
        ({"model": "missing.pkl"}, "missing.pkl"),
    ],
)
def test_tune_refuses_bad_arguments_and_writes_nothing(options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tenset.TensetError, match=words):
        tenset.tune(**{"task": TASK} | options)
    assert not list(tmp_path.iterdir())
