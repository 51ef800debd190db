"""make-dataset, train and eval-model."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xgboost

from tenset.cli import main
from tenset.learning.dataset import batches, reuse
from tenset.learning.dataset.store import load_datasets
from tenset.learning.dataset.stored_features import StoredFeatures
from tenset.learning.models import trees, xgb
from tenset.records.folders import SHIPPED_RECORDS
from tenset.records.record import canonical_key
from tenset.records.tenset_tasks import read_tenset_tasks
from tenset.system.files import state_of

ROOT = Path(__file__).parents[2]

SAMPLE = ROOT / "tests" / "records" / "samples" / "made-up-v1.json"
RECORDS = [line for line in SAMPLE.read_bytes().splitlines() if not line.startswith(b"#")]


@pytest.fixture
def tenset(tmp_path, monkeypatch, capsys):
    """Runs in an empty folder. Gives the JSON object, or None after an error, and the text."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([*map(str, words), "--json"])
        out, err = capsys.readouterr()
        assert bool(status) != bool(out)
        return json.loads(out) if out else None, err

    return run


@pytest.fixture
def make(tenset):
    return lambda *words: tenset("make-dataset", "--min-sample-size", 1, *words)


def counts(result):
    return result["records"], result["tasks"], result["skipped"]


def write_log(name, content=None):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(SAMPLE.read_bytes() if content is None else content)
    shutil.copy(f"{SAMPLE}.tasks", f"{name.removesuffix('.gz')}.tasks")
    return path


def test_logs_are_files_folders_or_patterns(make):
    log = write_log("logs/([a,1],llvm) 'x'.json")
    for names in ([log], ["logs"], ["logs/*"], ["logs/([a,1]*.json"], [log, "logs"]):
        assert counts(make("--logs", *names)[0]) == (19, 2, {})
    assert "nothing.json: no such file" in make("--logs", "nothing.json")[1]


def test_bad_lines_are_counted_by_cause_and_change_nothing_else(make):
    make("--logs", SAMPLE, "--out-file", "clean.pkl")
    good = RECORDS[0]
    bad = [
        good[:50],
        b"\xff\xfe",
        b"[1]",
        b"x" * (2 << 20),
        good.replace(b"direct", b"other"),
        good.replace(b'"SP",2', b'"SP",9'),
        good.replace(b'"SP"', b'"??"'),
        good.replace(b"[0.001]", b"[0]"),
        good.replace(b"llvm", b"metal"),
        good.replace(b"llvm", b"llvm '"),
    ]
    write_log("x.json", b"\xef\xbb\xbf" + b"\r\n".join([*RECORDS, b"", b"# note", *bad]))
    result, text = make("--logs", "x.json")
    assert sum(result["skipped"].values()) == len(bad)
    assert "Skipped 2 lines: not UTF-8 JSON (first at x.json:22)" in text
    clean, dirty = load_datasets([Path("clean.pkl")]), load_datasets([Path("dataset.pkl")])
    np.testing.assert_array_equal(clean.features, dirty.features)
    np.testing.assert_array_equal(clean.labels, dirty.labels)


def test_neither_cut_lines_nor_workers_change_the_order_of_rows(make, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 2000)
    mixed = RECORDS[::2] + RECORDS[1::2]
    features = []
    for workers, lines in ((1, mixed), (3, [mixed[0][:-1], mixed[1][:-2], *mixed])):
        monkeypatch.setattr("tenset.runtime.cores.default_threads", lambda count=workers: count)
        write_log("x.json", b"\n".join(lines))
        make("--logs", "x.json")
        features.append(load_datasets([Path("dataset.pkl")]).features)
    np.testing.assert_array_equal(*features)


@pytest.mark.parametrize("flags", [(), ("--n-measurement", 4)])
def test_the_size_of_batches_changes_neither_the_records_nor_the_lines_named(
    make, monkeypatch, flags
):
    write_log("x.json", b"\n".join([*RECORDS, RECORDS[0].replace(b"direct", b"other"), *RECORDS]))
    records = []
    for size in (2000, 1 << 20):
        monkeypatch.setattr(batches, "_BATCH_BYTES", size)
        text = make("--logs", "x.json", "--out-file", f"{size}.pkl", *flags)[1]
        assert f"first at x.json:{len(RECORDS) + 1})" in text
        dataset = load_datasets([Path(f"{size}.pkl")])
        records.append(sorted(np.column_stack([dataset.labels, dataset.features]).tolist()))
    assert records[0] == records[1] and len(records[0]) == (8 if flags else 2 * len(RECORDS))


def test_a_cut_archive_keeps_the_lines_before_the_cut(make):
    write_log("x.json.gz", gzip.compress(SAMPLE.read_bytes())[:-4])
    assert make("--logs", ".")[0] == {
        "records": 19,
        "tasks": 2,
        "skipped": {"damaged compression": 1},
        "inferred_tasks": [],
        "reused_logs": 0,
    }


def test_an_empty_result_gives_the_fix_and_keeps_the_old_dataset(tenset, make):
    Path("dataset.pkl").write_text("old")
    assert "--min-sample-size 1" in tenset("make-dataset", "--logs", SAMPLE)[1]
    assert "loosen --hold-out" in make("--logs", SAMPLE, "--hold-out", "resnet-50")[1]
    shutil.copy(SAMPLE, "alone.json")
    assert "name it with --tasks" in make("--logs", "alone.json")[1]
    assert "one of the logs" in make("--logs", "alone.json", "--out-file", "alone.json")[1]
    assert Path("dataset.pkl").read_text() == "old"
    assert make("--logs", "alone.json", "--tasks", f"{SAMPLE}.tasks")[0]["records"] == 19


def test_counts_are_seeded_maxima_over_all_files(tenset, make):
    write_log("a.json")
    write_log("b.json")
    assert make("--logs", ".", "--sample-in-files", 1)[0]["records"] == 19
    assert make("--logs", ".", "--sample-in-files", 9, "--n-task", 9)[0]["records"] == 38
    assert make("--logs", ".", "--n-measurement", 20)[0]["records"] == 20 + 14
    result, _ = tenset(
        "make-dataset", "--logs", ".", "--min-sample-size", 20, "--n-task", 1, "--n-measurement", 5
    )
    assert counts(result) == (5, 1, {})
    samples = []
    for seed in (1, 1, 2):
        make("--logs", ".", "--n-measurement", 5, "--seed", seed)
        samples.append(Path("dataset.pkl").read_bytes())
    assert samples[0] == samples[1] != samples[2]


def test_records_that_share_a_line_are_sampled_one_by_one(make):
    write_log("x.json", b"".join(RECORDS))
    assert make("--logs", ".", "--n-measurement", 5)[0]["records"] == 10


def test_logs_of_other_tuners_are_named(make):
    autotvm = b'{"input": ["llvm", "dense", [], {}], "config": {}, "result": [[1], 0, 1, 1]}\n'
    metaschedule = b'[0, [[[], []], [0.1], {"kind": "llvm"}, []]]\n'
    for line, name in ((autotvm, "AutoTVM log"), (metaschedule, "MetaSchedule log")):
        write_log("x.json", line * 2)
        result, text = make("--logs", "x.json")
        assert not result
        assert name in text
        ((cause, lines),) = make("--logs", "x.json", SAMPLE)[0]["skipped"].items()
        assert (name in cause, lines) == (True, 2)


def test_preset_takes_our_own_logs_at_batch_1(make):
    write_log("x.json")
    assert make("--logs", ".", "--preset", "batch-size-1")[0]["records"] == 19
    tasks = Path("x.json.tasks")
    tasks.write_text(tasks.read_text().replace('"batch_size":1', '"batch_size":4'))
    assert "at batch 1" in make("--logs", ".", "--preset", "batch-size-1")[1]


def test_hold_out_knows_a_network_as_it_was_typed(make):
    tasks = Path(f"{write_log('x.json')}.tasks")
    tasks.write_text(tasks.read_text().replace("resnet_50", "resnet-50"))
    assert "no record is selected" in make("--logs", ".", "--hold-out", "all_five")[1]


def test_target_picks_machines(tenset, make):
    for machine in "abc":
        write_log(
            f"dataset/measure_records/{machine}/x.json",
            SAMPLE.read_bytes().replace(b" -model=sample", b""),
        )
    assert make("--target", "llvm -model=a", "llvm -model=b")[0]["tasks"] == 4
    assert make("--logs", "dataset", "--target", "llvm -model=a")[0]["tasks"] == 2
    assert "one of a, b, c" in make("--target", "llvm -model=z")[1]
    result, text = make()
    assert result["tasks"] == 6
    assert "Reading dataset/measure_records" in text
    result, _ = tenset("train", "--split-scheme", "by_target", "--models", "random")
    assert (result["train_records"], result["test_records"]) == (38, 19)
    assert "several machines" in tenset("eval-model", "--model-file", "random.pkl")[1]
    result, _ = tenset("eval-model", "--model-file", "random.pkl", "--target", "llvm -model=b")
    assert set(result["networks"]) == {"resnet_50"}


@pytest.fixture
def make_again(make):
    """How many logs were reused, having checked the result against a run from nothing."""

    def run(*words):
        Path("fresh.pkl").unlink(missing_ok=True)
        again, _ = make("--logs", "logs", *words)
        fresh, _ = make("--logs", "logs", *words, "--out-file", "fresh.pkl")
        assert again | {"reused_logs": 0} == fresh
        assert Path("dataset.pkl").read_bytes() == Path("fresh.pkl").read_bytes()
        return again["reused_logs"]

    write_log("logs/a.json", SAMPLE.read_bytes() + b"cut\n")
    write_log("logs/b.json")
    write_log("logs/empty.json", b"")
    assert run() == 0
    return run


def test_only_logs_that_changed_are_featurized_again(make, make_again, monkeypatch):
    log = Path("logs/b.json")
    with log.open("ab") as file:
        file.write(RECORDS[0].replace(b"[0.001]", b"[1e-09]") + b"\n")
    assert make_again() == 2
    assert load_datasets([Path("dataset.pkl")]).labels[:6].max() < 1e-3  # of the reused log

    status = log.stat()
    log.write_bytes(log.read_bytes().replace(b"1e-09", b"2e-09"))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert make_again() == 2
    log.unlink()
    assert make_again() == 2

    monkeypatch.setattr(batches, "featurize", None)
    assert "Reused 2 of 2 logs" in make("--logs", "logs")[1]


def test_task_files_flags_and_the_program_count_as_changes(make_again, monkeypatch):
    tasks = Path("logs/b.json.tasks")
    tasks.write_text(tasks.read_text().replace('"batch_size":1', '"batch_size":4'))
    assert make_again() == 3  # which changes no graph
    document = json.loads(tasks.read_text())
    document["tasks"][0]["variants"]["transposed"]["stages"][1]["is_weight"] ^= True
    tasks.write_text(json.dumps(document))
    assert make_again() == 2
    assert make_again("--min-sample-size", 20) == 3
    assert make_again() == 3
    assert make_again("--n-measurement", 5) == 0
    assert make_again("--n-measurement", 5, "--seed", 1) == 0
    assert make_again("--preset", "batch-size-1") == 0
    assert make_again() == 0
    monkeypatch.setattr(reuse, "_program_digest", lambda: b"another featurizer")
    assert make_again() == 0


def test_a_damaged_part_is_made_again(make_again):
    dataset = Path("dataset.pkl")
    dataset.write_bytes(dataset.read_bytes().replace(b"latencies", b"latencier", 1))
    assert make_again() == 2
    dataset.write_bytes(dataset.read_bytes()[:-1])
    assert make_again() == 0


def test_a_log_that_changes_while_it_is_read_is_not_reused(make, make_again, monkeypatch):
    log = write_log("logs/c.json")
    with monkeypatch.context() as patch:
        patch.setattr(
            "tenset.learning.dataset.make.load_featurizer", lambda: log.write_bytes(RECORDS[0])
        )
        assert make("--logs", "logs")[0]["records"] == 19 + 19 + 1
    write_log("logs/c.json")
    assert make_again() == 3


def test_a_terminated_run_leaves_the_last_dataset_and_nothing_else(make, make_again, monkeypatch):
    write_log("logs/c.json")
    Path(".tenset-scratch-999999999").mkdir()  # of a run that was killed
    with monkeypatch.context() as patch:
        patch.setattr(batches, "featurize", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert "interrupted" in make("--logs", "logs")[1]
    assert sorted(path.name for path in Path().iterdir()) == ["dataset.pkl", "fresh.pkl", "logs"]
    assert make_again() == 3


def test_cuda_records_are_taken(make):
    write_log("x.json", SAMPLE.read_bytes().replace(b"llvm", b"cuda"))
    assert counts(make("--logs", "x.json", "--target", "cuda -model=sample")[0]) == (19, 2, {})


def test_external_memory_gives_the_same_model_and_leaves_no_cache(tenset, make, monkeypatch):
    for name in "abcd":
        write_log(f"logs/{name}.json")
    make("--logs", "logs")
    monkeypatch.setattr(trees, "FIT", trees.FIT._replace(rounds=10, row_share=1))
    in_memory = tenset("train")[0]["models"]["xgb"]
    monkeypatch.setattr(xgb, "_IN_MEMORY_ROWS", 10)
    monkeypatch.setattr(xgb, "_PAGE_ROWS", 25)
    assert tenset("train")[0]["models"]["xgb"] == pytest.approx(in_memory)

    def fail(*_, **__):
        assert list(Path().glob(".tenset-scratch-*/*"))
        raise xgboost.core.XGBoostError("No space left\nStack trace")

    monkeypatch.setattr(xgboost, "train", fail)
    assert "(No space left); make room" in tenset("train")[1]
    usage = shutil.disk_usage(".")._replace(free=9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "XGBoost's cache needs" in tenset("train")[1]
    assert sorted(path.name for path in Path().iterdir()) == ["dataset.pkl", "logs", "xgb.pkl"]


def test_shares_of_the_records_grow_one_forest_in_turn(tenset, make, monkeypatch):
    make("--logs", SHIPPED_RECORDS / "int8-vnni.json.xz")
    monkeypatch.setattr(trees, "FIT", trees.FIT._replace(rounds=61))
    whole = tenset("train", "--train-ratio", 1)[0]
    monkeypatch.setattr(xgb, "_IN_MEMORY_ROWS", 10)
    monkeypatch.setattr(xgb, "_TREE_ROWS", whole["train_records"] // 3 + 1)
    train, seen = xgboost.train, []

    def watched(settings, matrix, rounds, xgb_model, **options):
        seen.append((matrix.num_row(), rounds))
        if xgb_model:  # what the earlier trees make of the bins is what they make of the features
            share = load_datasets([Path("dataset.pkl")]).features[shares[len(seen) - 1]]
            exact = xgb_model.inplace_predict(share[:, : matrix.num_col()].astype(np.float32))
            np.testing.assert_array_equal(xgb_model.predict(matrix), exact)
        return train(settings, matrix, rounds, xgb_model=xgb_model, **options)

    path, everything = Path("dataset.pkl"), np.ones(whole["train_records"], bool)
    shares = StoredFeatures({path: state_of(path)}, everything).dealt(3)
    monkeypatch.setattr(xgboost, "train", watched)
    dealt = tenset("train", "--train-ratio", 1)[0]
    assert seen[:-1] == list(zip(map(len, shares), (21, 20, 20), strict=True))
    assert dealt["models"]["xgb"]["pairwise_accuracy"] > 0.7


def test_eval_model_takes_tensets_flags(tenset, make):
    make("--logs", SAMPLE)
    tenset("train", "--models", "random")
    script = "eval_model_on_dataset", "--model-file", "random.pkl"
    assert "--log-file" in tenset(*script)[1]
    result, _ = tenset(
        *script, "--log-file", SAMPLE, "--log-file-network", "resnet_50", "--combine", "True"
    )
    assert 0 < result["combined"]["peak_score_1"] <= 1
    write_log("dataset/measure_records/platinum-8272/x.json")
    write_log("dataset/measure_records/e5-2673/x.json", b"")
    assert tenset(*script)[0]["networks"] == result["networks"]


def test_train_names_what_is_missing(tenset):
    assert "tenset make-dataset" in tenset("train")[1]
    assert (
        "choose from xgb, mlp, tlp, lgbm, analytical" in tenset("train", "--models", "xgb@other")[1]
    )
    assert "tenset train" in tenset("eval-model")[1]


def test_the_scripts_run_without_tvm(tmp_path):
    for script, *words in (
        ["make_dataset.py", "--logs", SAMPLE, "--min-sample-size", "1"],
        ["train_model.py", "--dataset", "dataset.pkl", "--use-gpu", "false"],
        ["eval_model_on_dataset.py", "--log-file", SAMPLE, "--combine", "1"],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", ROOT / "scripts" / script, *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        assert "numpy" in done.stderr
        assert " tvm" not in done.stderr
    assert "peak score@5" in done.stdout
    assert (tmp_path / "xgb.pkl").exists()


def test_a_model_of_public_records_beats_random_on_an_unseen_network(tenset, public_cpu):
    Path("dataset").symlink_to(public_cpu)
    result, _ = tenset(
        "make-dataset",
        "--hold-out",
        "all_five",
        "--preset",
        "batch-size-1",
        "--sample-in-files",
        40,
        "--n-measurement",
        150,
    )
    assert result["skipped"] == {}
    assert 30 < result["tasks"] <= 40
    (path,) = (public_cpu / "network_info").glob("((resnet_18,*")
    unseen = {canonical_key(task.key) for task in read_tenset_tasks(path)}
    assert unseen.isdisjoint(owner.task for owner in load_datasets([Path("dataset.pkl")]).tasks)
    metrics = tenset("train", "--models", "xgb@random")[0]["models"]
    assert metrics["xgb"]["pairwise_accuracy"] > 0.7 > 0.55 > metrics["random"]["pairwise_accuracy"]
    files = "xgb.pkl", "random.pkl"
    scores = tenset("eval-model", "--model-file", *files, "--network", "resnet-18")[0]["models"]
    xgb, floor = (scores[name]["networks"]["resnet_18"] for name in files)
    assert 1 >= xgb["top5"] >= xgb["top1"] > floor["top1"]
    assert "no successful record of dcgan" in tenset("eval-model", "--network", "dcgan")[1]


def test_inferred_tasks_are_listed_held_out_and_redone_with_their_file(make, public_cpu):
    (task_file,) = (public_cpu / "network_info").glob("((resnet_50,*")
    known = {canonical_key(task.key) for task in read_tenset_tasks(task_file)}
    for log in sorted(public_cpu.glob("measure_records/*/*.json")):
        lines = log.read_text().splitlines(keepends=True)[:20]
        if canonical_key(key := json.loads(lines[0])["i"][0][0]) in known:
            break
    Path("x.json").write_text("".join(lines))
    for reused_logs in (0, 1):
        result, text = make("--logs", "x.json")
        assert (result["inferred_tasks"], result["reused_logs"]) == ([key], reused_logs)
        assert key in text
    result, _ = make("--logs", "x.json", "--tasks", task_file)
    assert (result["inferred_tasks"], result["reused_logs"]) == ([], 0)
    Path("x.json").write_text("".join(lines).replace(json.loads(key)[0], "0" * 32))
    assert make("--logs", "x.json", "--tasks", task_file)[0]["inferred_tasks"]
    _, text = make("--logs", "x.json", "--tasks", task_file, "--hold-out", "resnet-50")
    assert "no record is selected" in text
