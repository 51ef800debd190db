import json
import lzma
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import TensetError
from tenset.records.record import MeasureErrorNo, RecordError, parse_record
from tenset.records.task_file import task_file_of, write_task_file
from tenset.records.tuning_log import append_trials, append_winners, read_tuning_log

SAMPLE = Path(__file__).parent / "samples" / "made-up-v1.json"


@pytest.fixture
def log(tmp_path):
    shutil.copy(task_file_of(SAMPLE), tmp_path)
    return Path(shutil.copy(SAMPLE, tmp_path))


def test_version_1_reads_and_writes_back(tmp_path):
    sample = read_tuning_log(SAMPLE)
    assert len(sample.trials) == 19
    assert [trial.predicted for trial in sample.trials[-2:]] == [1, None]
    assert sample.trials[-1].error == MeasureErrorNo.RUN_TIMEOUT_ERROR
    assert sample.trials[-1].latency_seconds == math.inf
    copy = tmp_path / "copy.json"
    write_task_file(copy, sample.task_file)
    append_trials(copy, sample.task_file, sample.trials)
    append_winners(copy, sample.task_file, [sample.best[0]])
    assert read_tuning_log(copy) == sample
    assert list(tmp_path.glob("*.json")) == [copy]


def test_a_winner_stands_until_its_task_has_another_trial(log):
    before = read_tuning_log(log)
    assert before.best == {0: before.trials[4], 1: before.trials[17]}
    append_trials(log, before.task_file, [before.trials[12]])
    assert read_tuning_log(log).best[0] == before.trials[4]
    append_trials(log, before.task_file, [before.trials[0]])
    assert read_tuning_log(log).best[0] == before.trials[5]
    assert read_tuning_log(log, 19) == before


def test_n_lines_counts_records():
    first = read_tuning_log(SAMPLE, 3)
    assert first.trials == read_tuning_log(SAMPLE).trials[:3]
    assert first.best == {0: first.trials[2]}


def test_a_line_cut_by_a_crash_costs_only_itself(log):
    before = read_tuning_log(log)
    log.write_bytes(SAMPLE.read_bytes() + SAMPLE.read_bytes()[:90])
    trial = replace(before.trials[0], predicted=0.25)
    append_trials(log, before.task_file, [trial])
    assert read_tuning_log(log).trials == [*before.trials, trial]


def test_compressed_files_and_windows_files_read_the_same(log):
    for path in (task_file_of(log), log):
        text = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n")
        Path(f"{path}.xz").write_bytes(lzma.compress(text))
        path.unlink()
    assert read_tuning_log(Path(f"{log}.xz")) == read_tuning_log(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "upgrade"),
        ('"load","a"', '"load","z"', "damaged"),
        ('"mul"', '"system"', "damaged"),
        ("}", "", "damaged"),
    ],
)
def test_a_bad_task_file_is_named(log, old, new, cause):
    task_file_of(log).write_text(task_file_of(log).read_text().replace(old, new))
    with pytest.raises(TensetError, match=rf"\.tasks.*{cause}"):
        read_tuning_log(log)


def test_a_log_of_other_tasks_is_not_taken_as_empty(log):
    log.write_bytes(SAMPLE.read_bytes().replace(b'[\\"', b'[\\"0'))
    with pytest.raises(TensetError, match="no line is a record"):
        read_tuning_log(log)


def test_a_missing_task_file_is_named(log):
    task_file_of(log).unlink()
    with pytest.raises(TensetError, match=r"made-up-v1\.json\.tasks is missing"):
        read_tuning_log(log)


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data())
def test_any_value_in_a_record_parses_or_gives_a_cause(data):
    value = json.loads(SAMPLE.read_bytes().splitlines()[0])
    part = data.draw(st.sampled_from([value["i"], *value["i"], value["r"], value["r"][0]]))
    part[data.draw(st.integers(0, len(part) - 1))] = data.draw(VALUES)
    try:
        record = parse_record(json.dumps(value).encode())
    except RecordError:
        return
    assert record.latency_seconds >= 0
    assert all(isinstance(number, int) for number in record.hardware)
