import ctypes
import os
import pickle
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import tenset
from tenset.backend.executable import Call, Place
from tenset.backend.export import export
from tenset.runtime.cpus import listed
from tenset.runtime.ports import Port
from tests.runtime import toy
from tests.runtime.toy import IDS, X

ALLOWED = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")
FIRST, LAST = ALLOWED[0], ALLOWED[-1]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, plain = tmp_path_factory.mktemp("cpus") / "model.so", toy.executable()
    call = Call("places", toy.kernel("places"), (Place("output", 1), Place("arena", 192)))
    outputs = (*plain.outputs, Port("places", (2, 16), "uint64"))
    export(replace(plain, calls=(*plain.calls, call), outputs=outputs), path)
    return path


def places(outputs):
    """The affinity of each thread that took part, of two at most."""
    rows = np.unpackbits(outputs[1].view(np.uint8), axis=1, bitorder="little")
    return sorted(np.flatnonzero(row).tolist() for row in rows if row.any())


def test_each_load_runs_on_its_own_cpus_and_leaves_the_caller_where_it_was(path):
    wanted = [
        ({"cpus": [LAST]}, [[LAST]]),
        ({"cpus": {LAST, FIRST}, "threads": 2}, [[FIRST], [LAST]]),
        ({"cpus": np.array([FIRST, LAST]), "threads": 1}, [[FIRST, LAST]]),
        ({"cpus": range(FIRST, FIRST + 1), "threads": 2}, [[FIRST]]),
        ({"threads": 2}, [ALLOWED, ALLOWED]),
    ]
    models = [(tenset.load(path, **options), expected) for options, expected in wanted]
    for model, expected in models * 2:
        for caller in (model, model.state({}), pickle.loads(pickle.dumps(model))):
            outputs = caller(IDS, X)
            assert places(outputs) == expected
            np.testing.assert_allclose(outputs[0], toy.expected(), rtol=1e-6)
        with pytest.raises(tenset.TensetError, match=toy.OUT_OF_RANGE):
            model(IDS + 100, X)
        assert sorted(os.sched_getaffinity(0)) == ALLOWED


@pytest.mark.parametrize(
    ("cpus", "message"),
    [
        ([FIRST, 9999], "has no CPU 9999"),
        ([-1], "has no CPU -1"),
        ([LAST], f"not allowed to run on CPU {LAST}; choose among {FIRST}$"),
        *((each, "names no CPUs") for each in ([], "0-1", 2, [0.0], [True])),
    ],
)
def test_cpus_that_cannot_be_used_are_refused(path, cpus, message):
    with (
        ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [FIRST])) as pool,
        pytest.raises(tenset.TensetError, match=message),
    ):
        pool.submit(tenset.load, path, cpus=cpus).result()


def test_tvms_callers_and_cs_name_cpus_too(path):
    module, outputs = tvm_ffi.load_module(str(path)), [X.copy(), np.zeros((2, 16), "uint64")]

    def in_a_fresh_thread():
        module["use_cpus"](LAST)
        for bad, error in ((9999, ValueError), (2**32, TypeError), ("0", TypeError)):
            with pytest.raises(error, match="CPU"):
                module["use_cpus"](bad)
        module["main"](IDS, X, *outputs)
        assert places(outputs) == [[LAST]]
        assert ctypes.CDLL(path).tenset_use_cpus((ctypes.c_int * 2)(FIRST, LAST), 2) == 0
        module["main"](IDS, X, *outputs)
        assert places(outputs) == [[FIRST], [LAST]]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_a_fresh_thread).result()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is for x86")
def test_a_library_of_an_earlier_release_says_what_it_cannot_do(call_tenset):
    old = Path(__file__).parents[1] / "released/samples/cnn.so"
    for flag, value in (("--cpus", FIRST), ("--simulate-cores", 4)):
        (line,) = call_tenset("bench", old, flag, value).stderr.splitlines()
        assert "is from an earlier release" in line and "export it again" in line


def test_cpus_are_listed_as_linux_does():
    assert listed({8, 0, 1, 2, 3, 10, 11}) == "0-3,8,10-11"
