import itertools
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.target import parse_target
from tenset.program.task import DIRECT, Program, Task
from tenset.records.record import MeasureErrorNo
from tenset.records.task_file import TaskFile, task_file_of, write_task_file
from tenset.records.tuning_log import Trial, TuningLog, append_trials, read_tuning_log
from tenset.report.charts import linear_axis, positive_axis
from tenset.report.summary import latency_history, ordered_pairs, summarize_tasks
from tenset.report.tuning_page import tuning_page

PARALLEL_ROWS = Program(DIRECT, [["AN", 2, 0, 3]])


def matmul(name, rows, calls=1):
    a, b = placeholder("a", (rows, 100)), placeholder("b", (100, 50))
    c = compute("c", (rows, 50), lambda i, j, k: a(i, k) * b(k, j), "i j", over=(100,))
    return Task(name, {DIRECT: ComputeGraph.of([a, b, c], ["a", "b", "c"])}, calls)


def trial(task, milliseconds, predicted=None, error=0):
    return Trial(task, PARALLEL_ROWS, (milliseconds / 1e3,), error, 0.5, 0, predicted)


TASKS = (matmul("small", 1000, calls=2), matmul("large", 3000), matmul("unlucky", 7))
TASK_FILE = TaskFile("net", parse_target("llvm -mcpu=haswell"), 2, TASKS)
TRIALS = [
    trial(0, 4, 0.2),
    trial(2, 1, 0.9, MeasureErrorNo.RUN_TIMEOUT_ERROR),
    trial(1, 6, 0.7),
    trial(0, 1, 0.8),
    trial(0, 2, 0.1),
]


def write_log(folder, trials=TRIALS, task_file=TASK_FILE):
    path = folder / "net.json"
    write_task_file(path, task_file)
    append_trials(path, task_file, trials)
    return path


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html.decode())

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def page_of(folder, *contents):
    return Page(tuning_page(read_tuning_log(write_log(folder, *contents))))


def test_history_weighs_the_best_so_far(tmp_path):
    history, complete_at = latency_history(read_tuning_log(write_log(tmp_path)))
    assert history == pytest.approx([0.014, 0.014, 0.014, 0.008, 0.008])
    assert complete_at == 3


def test_page_states_the_figures_failures_and_loops(tmp_path):
    page = page_of(tmp_path)
    text = "|".join(page.texts)
    assert "Estimated latency|8.00 ms|of the measured tasks only" in text
    assert re.search(r"large\|1\|6.00 ms\|75.0%\|5.00\|\d+%\|[a-zL23 -]+\|1\|500 ms\|small", text)
    assert re.search(r"small\|2\|1.00 ms\|25.0%\|10.0\|\d+%\|[a-zL23 -]+\|3\|1.50 s", text)
    assert "unlucky|1|all failed: run timeout error (1)" in text
    assert "67% of 3 pairs" in text
    assert "parallel i in 3000:\n  for j in 50:" in text
    dots = [each["class"] for name, each in page.tags if name == "circle"]
    assert dots.count("failed") == 1 and dots.count("good") == 4 + 1  # one ends the curve


def test_gflops_are_set_against_a_recorded_peak(tmp_path):
    log = read_tuning_log(write_log(tmp_path))
    task_file = SimpleNamespace(**vars(log.task_file) | {"peak_gflops": 25})
    page = Page(tuning_page(replace(log, task_file=task_file)))
    assert "25% of the peak of 25.0" in page.texts
    widths = [each["width"] for _, each in page.tags if each.get("class") == "speed"]
    assert widths == ["20.0%", "40.0%"]


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    name = '</title></pre><script src="x">&amp; é'
    task_file = replace(TASK_FILE, network=name, tasks=(matmul(name, 8),))
    page = page_of(tmp_path, [trial(0, 1, 0.5)], task_file)
    assert page.texts.count(name) == 2  # the heading and the table
    assert not any(tag == "script" or "src" in each for tag, each in page.tags)
    links = [each["href"] for _, each in page.tags if "href" in each]
    assert links == [f"#{each['id']}" for _, each in page.tags if "id" in each]


@pytest.mark.parametrize(
    ("trials", "sentence"),
    [
        ([], "No trial has succeeded."),
        ([trial(0, 1, 0.5, error=99)], "all failed: error 99 (1)"),
        ([trial(0, 1)], "The log holds no predictions."),
        ([replace(trial(0, 1), program=Program(DIRECT, [["CI", 9]]))], "steps do not fit"),
    ],
)
def test_log_with_little_in_it_says_so(tmp_path, trials, sentence):
    assert sentence in "|".join(page_of(tmp_path, trials).texts)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 4), st.integers(0, 3)), max_size=20))
def test_ordered_pairs_agree_with_trying_every_pair(rows):
    signs = [
        (one[1] - other[1]) * (one[2] - other[2])
        for one, other in itertools.combinations(rows, 2)
        if one[0] == other[0]
    ]
    summaries = summarize_tasks(TuningLog(TASK_FILE, [trial(*row) for row in rows], {}))
    assert ordered_pairs(summaries) == (sum(s < 0 for s in signs), sum(s != 0 for s in signs))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.floats(1e-6, 1e6), st.floats(1, 1e4))
def test_axes_hold_their_values_with_few_ticks(low, ratio):
    for axis in positive_axis("", low, low * ratio), linear_axis("", -low, low * ratio):
        assert -1e-9 <= axis.fraction(low) <= axis.fraction(low * ratio) <= 1 + 1e-9
        assert 2 <= len(axis.ticks) <= 15


def test_command_writes_beside_the_log(run_tenset, tmp_path):
    result = run_tenset("report", write_log(tmp_path), "--json")
    output = tmp_path / "net.html"
    assert json.loads(result.stdout) == {"output": str(output), "tasks": 3, "trials": 5}
    assert "8.00 ms" in Page(output.read_bytes()).texts


def test_command_never_overwrites_its_inputs(run_tenset, tmp_path):
    log = write_log(tmp_path)
    for path in log, task_file_of(log):
        before = path.read_bytes()
        result = run_tenset("report", log, "--output", path)
        assert result.returncode == 1 and "name another --output" in result.stderr
        assert path.read_bytes() == before
