import json
import shutil
from pathlib import Path

import pytest

from tenset.cli import main
from tenset.program.target import Target
from tenset.records.record import AUTOTVM, append_records, own_record, read_records
from tenset.records.task_file import TaskFile, read_task_file, workload_key, write_task_file
from tenset.records.tenset_tasks import read_tenset_tasks
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.imported import built_in_tasks

SAMPLES = Path(__file__).parent / "samples"
VERSIONS, TUNED = SAMPLES / "every-version.json", SAMPLES / "made-up-v1.json"
RESNET_50 = "((resnet_50,[(1,3,224,224)]),llvm).task.pkl"


@pytest.fixture
def tenset(capsys, monkeypatch, tmp_path):
    """The JSON object of a command that succeeds, or else its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if status else json.loads(output.out)

    return run


def test_stats_counts_by_task_whatever_the_spelling_of_its_key(tenset):
    autotvm = '{"input": ["llvm", "dense", [], {}], "config": {}, "result": [[1], 0, 1, 1]}\n'
    Path("a [1] 'x'.json").write_text(VERSIONS.read_text() + autotvm + '{"i": [["cut')
    stats = tenset("records", "stats", "a [1] 'x'.json")
    assert [(row["records"], row["failed"]) for row in stats["by_task"]] == [(1, 0)] * 3 + [(2, 1)]
    assert [row["latency_ms"] for row in stats["by_task"]] == pytest.approx([4, 0.03, 0.5, 0.03])
    assert stats["errors"] == {"run_timeout_error": 1}
    assert stats["skipped"] == {"a damaged AutoTVM record": 1, "not UTF-8 JSON": 1}
    Path("other.log").write_text(autotvm)
    assert f"other.log:1: {AUTOTVM}" in tenset("print-programs", "--filename", "other.log")


def test_json_may_come_before_the_verb(capsys):
    assert main(["records", "--json", "stats", str(VERSIONS)]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == 5


def test_best_keeps_the_fastest_of_each_task_with_the_task_file(tenset):
    assert tenset("records", "best", TUNED, "--out-file", "best.json.zst")["records"] == 2
    trials, best = read_tuning_log(TUNED).trials, read_tuning_log(Path("best.json.zst")).trials
    assert {trial.task: trial.latency_seconds for trial in best} == {
        task: min(trial.latency_seconds for trial in trials if trial.task == task)
        for task in (0, 1)
    }


def test_merge_drops_copies_and_keeps_a_second_measurement(tenset):
    records = list(read_records(VERSIONS))
    again = records[0]._replace(costs=[0.005])
    flat = records[4]._replace(key=records[3].key, timestamp=float(records[4].timestamp))
    append_records(Path("more.json"), [*records[:2], flat, again])
    result = tenset("records", "merge", VERSIONS, "more.json", "--out-file", "all.json.gz")
    assert result == {"records": 6, "duplicates": 3, "skipped": {}}
    assert list(read_records(Path("all.json.gz"))) == [*records, again]


def test_a_tuning_log_merged_with_its_copy_is_the_same_log(tenset):
    shutil.copy(TUNED, "copy.json")
    tenset("records", "merge", TUNED, "copy.json", "--out-file", "all.json")
    assert read_tuning_log(Path("all.json")) == read_tuning_log(TUNED)


@pytest.mark.parametrize("verb", [["best"], ["merge"], ["migrate", "--tasks", f"{TUNED}.tasks"]])
def test_no_verb_replaces_a_log_or_leaves_a_part_of_one(tenset, tmp_path, verb):
    shutil.copy(TUNED, "log.json")
    Path("empty.json").touch()
    for source in ("log.json", TUNED):
        assert "exists already" in tenset(
            "records", verb[0], source, *verb[1:], "--out-file=log.json"
        )
    assert "no records" in tenset(
        "records", verb[0], "empty.json", *verb[1:], "--out-file=new.json"
    )
    assert Path("log.json").read_bytes() == TUNED.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.json", "log.json"]


def test_migrate_finds_the_keys_that_tvm_later_gave_the_same_records(tenset, public_logs):
    old, new = (public_logs / "ansor" / f"tenset-resnet50-v0.{minor}.json" for minor in (3, 5))
    tasks = public_logs / "ansor" / "tenset-resnet50-tasks.pkl"
    result = tenset("records", "migrate", old, "--tasks", tasks, "--out-file", "new.json")
    assert (result["records"], result["matched"]) == (29, 24)
    truth = {record.timestamp: record.key for record in read_records(new)}
    pairs = list(zip(read_records(old), read_records(Path("new.json")), strict=True))
    changed = [after for before, after in pairs if after != before]
    assert [record.key for record in changed] == [truth[record.timestamp] for record in changed]
    assert all(after._replace(key=before.key) == before for before, after in pairs)


def test_migrate_matches_by_shapes_and_leaves_what_is_ambiguous(tenset, public_logs, public_cpu):
    def migrate(logs, name):
        tasks, out = public_cpu / "network_info" / RESNET_50.replace("50", name), f"{name}.json"
        return tenset("records", "migrate", logs, "--tasks", tasks, "--out-file", out)["by_key"]

    keys = [
        row for row in migrate(public_logs / "ansor/ansor-bench-resnet18", "18") if row["new_key"]
    ]
    assert (len(keys), sum(row["hits"] for row in keys)) == (17, 1624)
    for row in keys:
        sizes = [size for shape in json.loads(row["key"])[1:] for size in shape]
        assert json.loads(row["new_key"])[1:] == sizes
    rows = migrate(public_logs / "ansor/tenset-resnet50-v0.3.json", "50")
    assert {row["new_key"] for row in rows if len(row["candidates"]) > 1} == {None}


def test_the_estimate_of_a_tuning_log_is_tunes_own(tenset):
    log = read_tuning_log(TUNED)
    tasks, name = log.task_file.tasks, log.task_file.network
    expected = sum(tasks[task].calls * best.latency_seconds for task, best in log.best.items())
    result = tenset("estimate-latency", "--network", name, "--log-file", TUNED)
    assert result["estimated_latency_ms"] == pytest.approx(1e3 * expected)
    assert "no task file of x.onnx" in tenset(
        "estimate-latency", "--network=x.onnx", "--log-file", TUNED
    )


def test_a_built_in_network_takes_tasks_of_the_same_shape_on_one_machine(tenset):
    tasks = built_in_tasks("dcgan")
    first, log = tasks[0], Path("log.json")
    write_task_file(log, TaskFile("another", Target("llvm"), 1, (first,)))
    for model, seconds in (("a", 0.002), ("a", 0.003), ("b", 0.001)):
        target = Target("llvm", (("model", model),))
        append_records(log, [own_record(workload_key(first, "direct"), target, 1, [], [seconds])])
    command = ["estimate_network_latency", "--network", "dcgan", "--log-file", log]
    assert "several machines" in tenset(*command)
    result = tenset(*command, "--target", "llvm -model=a")
    assert result["estimated_latency_ms"] == pytest.approx(2 * first.calls)
    assert result["missing_tasks"] == len(tasks) - 1


def test_ansors_records_stand_for_built_in_tasks(tenset, public_logs):
    log = public_logs / "ansor" / "tenset-resnet50-v0.5.json"
    rows = tenset("estimate-latency", "--network", "resnet_50", "--log-file", log)["by_task"]
    (stem,) = (record for record in read_records(log) if "224, 224" in record.key)
    assert rows[0]["matched_by"] == "shape"
    assert rows[0]["latency_ms"] == pytest.approx(1e3 * stem.latency_seconds)


def test_a_networks_records_are_gathered_and_added_up(tenset, public_cpu):
    Path("dataset").symlink_to(public_cpu)
    gathered = tenset("network2measure-records")
    records = list(read_records(Path("tmp.json")))
    assert gathered == {"records": 24158, "tasks": 27, "missing_tasks": 1, "skipped": {}}
    expected = sum(
        task.calls * min((r.latency_seconds for r in records if r.key == task.key), default=0)
        for task in read_tenset_tasks(public_cpu / "network_info" / RESNET_50)
    )
    result = tenset("estimate-latency", "--network", "resnet-50", "--log-file", "tmp.json")
    assert result["estimated_latency_ms"] == pytest.approx(1e3 * expected)
    assert result["missing_tasks"] == 1
    assert "exists already" in tenset("network2measure-records")
    assert "no llvm task file" in tenset(
        "network2measure-records", "--batch-size=3", "--out-file=x"
    )


def test_our_own_dataset_folder_is_gathered_with_its_task_file(tenset):
    own = read_task_file(Path(f"{TUNED}.tasks"))
    for folder in ("network_info", "measure_records/here"):
        Path("dataset", folder).mkdir(parents=True)
    write_task_file(Path(f"dataset/network_info/(({own.network},[(1,8)]),llvm)"), own)
    shutil.copy(TUNED, "dataset/measure_records/here")
    tenset("network2measure-records", "--network", own.network)
    gathered, original = (read_tuning_log(log).trials for log in (Path("tmp.json"), TUNED))
    assert [trial.costs for trial in gathered] == [trial.costs for trial in original]


def test_a_task_file_in_place_of_a_log_is_named_as_such(tenset):
    assert "is a task file, not a log" in tenset("records", "stats", SAMPLES / "tvm-0.19.task.pkl")
