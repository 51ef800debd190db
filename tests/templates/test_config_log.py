import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.cli import main
from tenset.records.record import RecordError
from tenset.templates.config_log import config_line, parse_config_record, read_configs, short_name

SAMPLE = Path(__file__).parent / "samples" / "autotvm-v0.2.log"
LINE = SAMPLE.read_bytes().splitlines()[0]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=6,
)


def records(capsys, *arguments):
    assert main(["records", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_sample_opens_and_is_written_back_the_same():
    good, failed = read_configs(SAMPLE)
    assert (good.number, good.latency_seconds, good.knobs[0]) == (7, 0.002, ["tile", "sp", [-1, 8]])
    assert (failed.error, failed.latency_seconds) == (1, math.inf)
    assert short_name(good.key) == "matmul(64, 32, 16)"
    for record, line in zip((good, failed), SAMPLE.read_bytes().splitlines(), strict=True):
        assert json.loads(config_line(record)) | {"tvm_version": "0.27.0"} == json.loads(line)


def test_every_public_log_is_read_whole(public_logs, capsys):
    logs = sorted((public_logs / "autotvm").iterdir())
    assert len(logs) >= 6
    for log in logs:
        lines = [json.loads(line) for line in log.read_text().splitlines() if line[:1] == "{"]
        results = [line.get("result") or line["r"] for line in lines]
        stats = records(capsys, "stats", log)
        assert (stats["records"], stats["skipped"]) == (len(lines), {})
        assert stats["failed"] == sum(bool(result[1]) for result in results)
        fastest = min(sum(costs) / len(costs) for costs, error, *_ in results if not error)
        best = records(capsys, "best", log)["by_task"]
        assert min(row["latency_ms"] for row in best) == pytest.approx(fastest * 1e3)


def test_a_log_as_people_save_it_counts_the_same(tmp_path, capsys):
    good, failed = SAMPLE.read_bytes().splitlines()
    messy = tmp_path / "a [1].log"
    messy.write_bytes(b"\xef\xbb\xbf# note\r\n\r\n" + good[:90] + good + b"\r\n" + failed)
    stats = records(capsys, "stats", messy)
    assert stats["by_task"] == records(capsys, "stats", SAMPLE)["by_task"]
    assert (stats["errors"], stats["skipped"]) == (
        {"instantiation_error": 1},
        {"not UTF-8 JSON": 1},
    )
    merged = records(capsys, "merge", messy, SAMPLE, "--out-file", tmp_path / "all.log")
    assert (merged["records"], merged["duplicates"]) == (2, 2)
    records(capsys, "best", messy, "--out-file", tmp_path / "best.log")
    assert (tmp_path / "best.log").read_bytes() == good + b"\n"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_any_field_may_be_damaged(data):
    whole = part = json.loads(LINE)
    while True:
        key = data.draw(st.sampled_from([*part] if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.booleans())):
            break
        part = part[key]
    part[key] = data.draw(JSON_VALUES)
    try:
        record = parse_config_record(json.dumps(whole).encode())
    except RecordError as error:
        assert str(error) in ("a damaged AutoTVM record", "not UTF-8 JSON")
    else:
        again = parse_config_record(config_line(record))
        assert (again.key, again.latency_seconds) == (record.key, record.latency_seconds)
        assert short_name(record.key).startswith(record.template)
