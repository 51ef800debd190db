import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import tenset
from tenset.cli import main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "records" / "samples"
LOG, PICKLE = SAMPLES / "made-up-v1.json", SAMPLES / "tvm-0.19.task.pkl"


@pytest.fixture
def result(capfd):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        (entries,) = json.loads(capfd.readouterr().out).values()
        return entries

    return run


def test_a_log_and_its_task_file_show_the_same_tasks(result):
    from_file = {each["key"]: each["computation"] for each in result("print-tasks", f"{LOG}.tasks")}
    from_log = {each["key"]: each["computation"] for each in result("print-tasks", LOG)}
    assert from_log
    assert from_log.items() <= from_file.items()


def test_tensets_scripts_take_tensets_flags_and_folders(tmp_path, monkeypatch, capsys):
    (tmp_path / "dataset" / "network_info").mkdir(parents=True)
    shutil.copy(PICKLE, tmp_path / "dataset" / "network_info" / "all_tasks.pkl")
    monkeypatch.chdir(tmp_path)
    task, record = tenset.load_tasks(PICKLE)[0], tenset.load_records(LOG)[0]
    for script, flags, words in [
        ("print_all_tasks.py", [], f"workload_key: {task.key}\nCompute DAG:\n{task}\n"),
        ("print_programs.py", ["--filename", str(LOG)], f"Program:\n{record.program()}\n"),
    ]:
        monkeypatch.setattr(sys, "argv", [script, *flags, "--idx", "0"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / "scripts" / script), run_name="__main__")
        output = capsys.readouterr().out
        assert output.startswith("=" * 60 + "\nIndex: 0\n")
        assert output.endswith(words)


def test_a_negative_index_counts_from_the_end(result):
    assert result("print-programs", LOG, "--idx", -2) == result("print-programs", LOG)[-2:-1]


def test_assembly_is_for_the_target(result):
    target = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"
    (shown,) = result("print-programs", LOG, "--idx", 0, "--assembly", "--target", target)
    assert "x0" in shown["assembly"]
    assert "%r" not in shown["assembly"]


def test_an_inferred_task_is_marked(public_cpu, tmp_path, monkeypatch, result):
    log = min(public_cpu.glob("measure_records/*/*.json"))
    monkeypatch.chdir(tmp_path)
    shutil.copy(log, "lone.json")
    for command in ("print-tasks", "print-programs"):
        (known,), (lone,) = (result(command, each, "--idx", 0) for each in (log, "lone.json"))
        assert (known["inferred"], lone["inferred"]) == (False, True)
        assert known["name"] == lone["name"]


def test_one_broken_record_does_not_hide_the_others(tmp_path, result):
    line = LOG.read_text().splitlines()[0]
    broken = json.loads(line)
    broken["i"][1][1] = [["CI", 99]]
    (tmp_path / "log.json").write_text(f"{json.dumps(broken)}\n{line}\n")
    first, second = result("print-programs", tmp_path / "log.json", "--tasks", f"{LOG}.tasks")
    assert "log.json:1: step 0" in first["problem"]
    assert "..." in second["loop_nest"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["print-tasks"], "no such folder"),
        (["print-tasks", "none.json"], "no such file"),
        (["print-tasks", PICKLE, "--idx", 999], "has no entry 999"),
        (["print-programs", LOG, "--idx", -999], "has no entry -999"),
        (["print-programs", LOG, "--target", "native"], "add --assembly"),
        (["print-programs", "lone.json"], "no task file has the key"),
        (["print-tasks", "lone.json"], "no task file has the key"),
    ],
)
def test_bad_input_gets_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(LOG, "lone.json")
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
