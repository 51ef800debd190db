import copy
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tenset
from tenset.backend.export import export
from tenset.runtime.cores import runnable_threads
from tenset.runtime.manifest import format_manifest, parse_manifest
from tenset.runtime.ports import Port
from tests.runtime import toy
from tests.runtime.toy import IDS, X

PRELUDE = """
import os, sys, threading, numpy as np, tenset.runtime.library
ids, x = np.arange(4), np.ones((4, 8), "float32")
tenset.runtime.library.runnable_threads = lambda threads: threads
model = tenset.load(sys.argv[1], threads=3)
y, tasks = model(ids, x)
def is_right(is_alone=True):
    again, tasks = model(ids, x)
    return (tasks == 3 or not is_alone) and np.array_equal(again, y)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "model.so"
    export(toy.executable(counts_tasks=True), path)
    return path


def start(script, path):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def finish(process):
    try:
        printed, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 0
    return printed.split()


def test_takes_inputs_by_position_or_name_in_any_layout(path):
    model = tenset.load(str(path))
    assert model.inputs == (Port("ids", (4,), "int64"), Port("x", (4, 8), "float32"))
    assert [port.name for port in model.outputs] == ["y", "tasks"]
    unaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(4, 8)
    for y, _ in (
        model(IDS, X),
        model(x=X, ids=IDS),
        model({"x": X, "ids": IDS}),
        model(IDS.tolist(), x=np.asfortranarray(X)),
        model(np.repeat(IDS, 2)[::2], unaligned),
    ):
        np.testing.assert_allclose(y, toy.expected(), rtol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((IDS,), {}, "'x' is missing"),
        ((IDS, X, X), {}, "got 3 inputs"),
        ((IDS,), {"z": X}, "no input 'z'"),
        ((IDS, X), {"x": X}, "'x' is given twice"),
        ((IDS, X.T), {}, r"shape \(8, 4\)"),
        ((IDS, X.astype("float64")), {}, "float64, not float32"),
        ((IDS, X.astype(">f4")), {}, "not float32"),
        ((IDS, None), {}, r"shape \(\)"),
        (([[1], [1, 2]], X), {}, "not an array"),
        ((IDS + 10**9, X), {}, toy.OUT_OF_RANGE),
    ],
)
def test_a_bad_call_is_named_and_the_next_one_works(path, inputs, named, message):
    model = tenset.load(path)
    with pytest.raises(tenset.TensetError, match=message):
        model(*inputs, **named)
    np.testing.assert_allclose(model(IDS, X)[0], toy.expected(), rtol=1e-6)


def test_no_more_threads_start_than_can_run(path):
    model = tenset.load(path, threads=1024)
    assert model.threads == 1024
    assert model(IDS, X)[1] == runnable_threads(1024) <= len(os.sched_getaffinity(0))


def test_each_load_keeps_its_own_count_of_threads(path, monkeypatch):
    monkeypatch.setattr("tenset.runtime.library.runnable_threads", lambda threads: threads)
    models = {threads: tenset.load(path, threads) for threads in (1, 5, 2)}
    assert [int(model(IDS, X)[1]) for model in [*models.values()] * 2] == [1, 5, 2] * 2
    for threads in (0, 1.5, 10**6):
        with pytest.raises(tenset.TensetError, match="threads"):
            tenset.load(path, threads)


def test_calls_from_several_threads_do_not_mix(path):
    model = tenset.load(path, threads=2)

    def worst_difference(caller):
        x = X + np.float32(caller / 4)
        return max(np.abs(model(IDS, x)[0] / toy.expected(x=x) - 1).max() for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(worst_difference, range(4))) < 1e-5


def test_two_processes_run_at_once_pin_nothing_and_need_no_tvm(path):
    script = """
    print(all(is_right() for _ in range(2000)))
    print(*{len(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")})
    print(any(name.startswith(("tvm", "llvmlite")) for name in sys.modules))
    """
    for process in [start(script, path), start(script, path)]:
        assert finish(process) == ["True", str(len(os.sched_getaffinity(0))), "False"]


def test_a_child_forked_in_the_middle_of_a_call_runs_and_exits(path):
    script = """
    import signal
    def keep_calling():
        while True:
            model(ids, x)
    threading.Thread(target=keep_calling, daemon=True).start()
    for _ in range(5):
        if not os.fork():
            signal.alarm(30)
            sys.exit(0 if is_right() else 1)
        print(os.wait()[1], is_right(is_alone=False), flush=True)
    """
    assert finish(start(script, path)) == ["0", "True"] * 5


def test_a_caller_with_a_small_stack_is_safe(path):
    script = """
    threading.stack_size(128 << 10)
    threading.Thread(target=lambda: print(is_right())).start()
    """
    assert finish(start(script, path)) == ["True"]


def test_dropping_it_frees_its_code_and_threads(path):
    script = """
    def footprint():
        return len(os.listdir("/proc/self/task")), sys.argv[1] in open("/proc/self/maps").read()
    before = footprint()
    del model
    __import__("time").sleep(0.1)  # a joined thread lingers in /proc
    print(before[0] - footprint()[0], before[1], footprint()[1])
    """
    assert finish(start(script, path)) == ["2", "True", "False"]


def test_a_path_exported_again_loads_anew_beside_the_old(tmp_path):
    models = []
    for seed in range(2):
        export(toy.executable(seed), tmp_path / "model.so")
        models.append(tenset.load(tmp_path / "model.so"))
    for seed, model in enumerate(models):
        np.testing.assert_allclose(model(IDS, X), toy.expected(seed=seed), rtol=1e-6)


@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_outlives_the_original_and_its_file(path, tmp_path, monkeypatch, twin_of):
    monkeypatch.chdir(shutil.copytree(path.parent, tmp_path / "gone"))
    model = tenset.load(path.name, threads=5)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("gone")
    Path(path.name).write_text("another network")
    twin = twin_of(twin_of(model))
    del model
    gc.collect()
    assert twin.threads == 5
    np.testing.assert_allclose(twin(IDS, X)[0], toy.expected(), rtol=1e-6)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing_takes_it(path, method):
    model = tenset.load(path)
    y, _ = model(IDS, X)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        np.testing.assert_array_equal(pool.submit(model, IDS, X).result()[0], y)


def test_a_file_rewritten_in_place_is_not_pickled(path, tmp_path):
    model = tenset.load(shutil.copy(path, tmp_path))
    with (tmp_path / path.name).open("ab") as file:
        file.write(b"more")
    with pytest.raises(tenset.TensetError, match=r"model\.so: was rewritten"):
        pickle.dumps(model)


def test_profile_times_each_call(path):
    names, seconds = zip(*tenset.load(path).profile(IDS, x=X), strict=True)
    assert names == ("check ids", "embed", "exp", "count")
    assert min(seconds) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "not a library that tenset exported"),
        (lambda content: toy.onnx_model().SerializeToString(), "not a library"),
        (lambda content: Path(sys.executable).read_bytes(), "not a library"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content.replace(b'version": 1', b'version": 9'), "upgrade tenset"),
        (lambda content: content.replace(b'"inputs"', b'"inpu\xffs"'), "damaged manifest"),
        (lambda content: content[:18] + b"\0\0" + content[20:], "another architecture"),
    ],
)
def test_a_bad_file_is_refused(path, tmp_path, change, message):
    (tmp_path / "bad.so").write_bytes(change(path.read_bytes()))
    with pytest.raises(tenset.TensetError, match=f"bad.so: .*{message}"):
        tenset.load(tmp_path / "bad.so")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tenset.TensetError, match=r"gone\.so: .*No such file"):
        tenset.load(tmp_path / "gone.so")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.data())
def test_a_file_cut_anywhere_is_refused(path, data):
    content, cut = path.read_bytes(), path.with_name("cut.so")
    cut.write_bytes(content[: data.draw(st.integers(6, len(content) - 1))])
    with pytest.raises(tenset.TensetError, match="cut short"):
        tenset.load(cut)


def test_the_sample_of_format_1_still_reads():
    text = Path(__file__).with_name("manifest_v1.json").read_bytes()
    (manifest,) = parse_manifest(text)
    assert manifest.inputs[0] == Port("ids", (4,), "int64")
    assert json.loads(format_manifest(manifest)) == json.loads(text)
