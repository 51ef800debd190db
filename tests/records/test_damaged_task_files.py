"""What fuzz/ checks, on its seeds and on the kinds of input that have broken a reader."""

import codecs
import json
import pickle

import pytest

from fuzz.readers import READERS, SAMPLES
from tenset.errors import ProgramError, TensetError
from tenset.records.task_file import read_task_file
from tenset.records.tenset_tasks import PickledTask, read_tenset_tasks

TASKS = SAMPLES / "made-up-v1.json.tasks"


def nested(depth):
    body = ["constant", "float32", "1.0"]
    for _ in range(depth):
        body = ["exp", "float32", body]
    return body


def nested_index(depth):
    index = ["index", 1, []]
    for _ in range(depth):
        index = ["index", 0, [[["min", index, 5], 1]]]
    return index


def changed(tmp_path, part, name, value):
    document = json.loads(TASKS.read_text())
    task = document["tasks"][0]
    stage = task["variants"]["direct"]["stages"][-1]
    {"file": document, "task": task, "stage": stage}[part][name] = value
    (tmp_path / "x.tasks").write_text(json.dumps(document))
    return tmp_path / "x.tasks"


@pytest.mark.parametrize("name", READERS)
def test_each_harness_has_seeds_that_pass(name):
    seeds = list(SAMPLES.glob(f"*{READERS[name].suffix}"))
    assert seeds
    for seed in seeds:
        READERS[name].check(seed)


@pytest.mark.parametrize(
    "change",
    [
        ("task", "name", "\ud800"),
        ("task", "weight", -1),
        ("stage", "recipe", "\ud800"),
        ("stage", "body", ["constant", "int32", "1" + "0" * 400]),
        ("stage", "body", nested(400)),
        ("stage", "body", nested_index(200)),
        ("file", "peak_gflops", 10**400),
        ("file", "peak_gflops", float("nan")),
        ("file", "target", "llvm 'x"),
    ],
    ids=lambda change: change[1],
)
def test_a_task_file_that_would_fail_later_is_refused(tmp_path, change):
    with pytest.raises(TensetError, match=r"x\.tasks: is damaged"):
        read_task_file(changed(tmp_path, *change))


@pytest.mark.parametrize("body", [nested(199), nested_index(49)], ids=["operations", "indices"])
def test_the_deepest_expression_allowed_can_be_used(tmp_path, body):
    path = changed(tmp_path, "stage", "body", body)
    assert read_task_file(path).tasks
    READERS["tasks"].check(path)


def test_a_task_file_may_have_been_saved_on_windows(tmp_path):
    text = json.dumps(json.loads(TASKS.read_text()), indent=1).replace("\n", "\r\n")
    (tmp_path / "x.tasks").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert read_task_file(tmp_path / "x.tasks") == read_task_file(TASKS)


@pytest.mark.parametrize(
    ("module", "name"), [("tvm.contrib.cc", "create_shared"), ("tvm.runtime.object", "os.system")]
)
def test_a_name_in_tvm_is_not_enough(tmp_path, module, name):
    (tmp_path / "x.pkl").write_bytes(f"c{module}\n{name}\n.".encode())
    with pytest.raises(TensetError, match=f"names '{module}.{name}', which is not allowed"):
        read_tenset_tasks(tmp_path / "x.pkl")


def doubled(kind):
    value = kind()
    for _ in range(80):
        value = kind([value, value])
    return pickle.dumps(value, 2)[2:-1]


@pytest.mark.parametrize(
    "content",
    [
        pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
        pickle.EMPTY_DICT + doubled(tuple) + pickle.NONE + pickle.SETITEM,
        pickle.EMPTY_SET + pickle.MARK + doubled(tuple) + pickle.ADDITEMS,
        b"ctvm.runtime.container\nString\n" + doubled(list) + pickle.TUPLE1 + pickle.REDUCE,
    ],
    ids=["memo", "key", "set", "text"],
)
def test_a_small_pickle_cannot_ask_for_endless_work(tmp_path, content):
    (tmp_path / "x.pkl").write_bytes(content + pickle.STOP)
    with pytest.raises(TensetError, match="is not a task file"):
        read_tenset_tasks(tmp_path / "x.pkl")


@pytest.mark.parametrize(("kind", "field"), [("ComputeOp", "name"), ("tir.Call", "args")])
def test_a_pickled_graph_that_would_fail_later_is_refused(kind, field):
    document = json.loads(read_tenset_tasks(SAMPLES / "tvm-0.19.task.pkl")[0].tensors)
    document["nodes"].append({"type_key": "Array", "data": []})
    for node in document["nodes"]:
        if node["type_key"] == kind and node["attrs"].get("name") in (None, "scale"):
            node["attrs"][field] = str(len(document["nodes"]) - 1) if field == "args" else None
            break
    with pytest.raises(ProgramError, match="damaged"):
        _ = PickledTask("", 1, json.dumps(document)).graph
