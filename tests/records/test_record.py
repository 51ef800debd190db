import codecs
import itertools
import json
import re
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.errors import TensetError
from tenset.records.compression import OPENERS, open_bytes
from tenset.records.record import (
    AUTOTVM,
    MAX_LINE_BYTES,
    MAX_STEPS,
    METASCHEDULE,
    _unjoined,
    append_records,
    json_line,
    log_lines,
    read_records,
    record_to_json,
)
from tenset.records.scan import Scan
from tenset.records.tuning_log import read_tuning_log

SAMPLE = Path(__file__).parent / "samples" / "every-version.json"
COMMENT, *LINES = SAMPLE.read_bytes().splitlines()
RECORDS = list(read_records(SAMPLE))
BOM = codecs.BOM_UTF8


def scanned(path):
    scan = Scan([path])
    records = [record for _, record in scan.records()]
    return records, {cause: skip.lines for cause, skip in scan.skipped.items()}


def values_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines() if line[:1] == b"{"]


def test_every_version_and_step_is_written_back_as_it_was(tmp_path):
    assert [record.version for record in RECORDS] == [f"v0.{minor}" for minor in range(2, 7)]
    assert len({step[0] for record in RECORDS for step in record.steps}) == 14
    assert RECORDS[2].target_host == "llvm -mtriple=aarch64-linux-gnu"
    assert RECORDS[4].input_names == ("weights", "indices")
    append_records(tmp_path / "log.json", RECORDS)
    assert values_in(tmp_path / "log.json") == values_in(SAMPLE)


def test_an_old_record_that_gains_a_field_is_written_in_the_newest_version():
    value = record_to_json(RECORDS[1]._replace(target_host="llvm"))
    assert (value["v"], value["i"][0][3:]) == ("v0.6", ["llvm", 2, []])


def test_public_logs_are_written_back_as_they_were_or_named(public_logs):
    ansor = list((public_logs / "ansor").rglob("*.json"))
    assert len(ansor) == 30
    for log in ansor:
        records, skipped = scanned(log)
        assert not skipped
        assert [json.loads(json_line(record_to_json(each))) for each in records] == values_in(log)
    for folder, cause in (("autotvm", AUTOTVM), ("metaschedule", METASCHEDULE)):
        for log in (public_logs / folder).iterdir():
            scan = Scan([log])
            with pytest.raises(TensetError, match=cause):
                list(scan.lines())
            assert list(scan.skipped) == [cause]
            with pytest.raises(TensetError, match=cause):
                read_tuning_log(log)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_a_log_as_people_save_it_gives_the_same_records(tmp_path_factory, data):
    fillers = [b"", b"\n", b"\r\n", b"\r\n \t\r\n", b"\n" + BOM, BOM, COMMENT + b"\n"]
    fillers += [b"\n# " + LINES[0] + b"\n", b"\n#" + LINES[0] + b"\n", b"\n" + COMMENT]
    fillers += [b'\n# {"predicted":0.5}', b'\n# {"winner":' + LINES[0] + b"}"]
    text, cut = b"", 0
    for line in LINES:
        if data.draw(st.booleans()):
            ending = data.draw(st.sampled_from([b"", b"\n", b"\0" * 9]))
            text += b"\n" + line[: data.draw(st.integers(1, len(line) - 1))] + ending
            cut += 1
        else:
            text += data.draw(st.sampled_from(fillers))
        text += line
    log = tmp_path_factory.getbasetemp() / """a [1, 2] "it's" {x}.json"""
    log.write_bytes(text)
    assert scanned(log) == (RECORDS, {"not UTF-8 JSON": cut} if cut else {})


def test_input_past_the_limits_costs_only_its_line(tmp_path):
    def with_steps(count):
        return json_line(record_to_json(RECORDS[0]._replace(steps=[["CR", 1]] * count)))

    longest = LINES[0][:-1].ljust(MAX_LINE_BYTES - 1) + b"}\n"
    log = tmp_path / "log.json"
    log.write_bytes(b"x" * 3 * MAX_LINE_BYTES + b"\n" + with_steps(MAX_STEPS + 1))
    with log.open("ab") as file:
        file.write(with_steps(MAX_STEPS) + longest)
    records, skipped = scanned(log)
    assert [len(record.steps) for record in records] == [MAX_STEPS, 8]
    assert skipped == {"line over 1 MiB": 1, "over 4,096 steps": 1}


@pytest.mark.parametrize("suffix", OPENERS)
def test_compressed_logs_may_be_joined_or_cut(tmp_path, suffix):
    log = tmp_path / f"log.json{suffix}"
    with open_bytes(log, "wb") as file:
        file.write(SAMPLE.read_bytes() * 200)
    whole = log.read_bytes()
    log.write_bytes(whole * 2)
    assert scanned(log) == (RECORDS * 400, {})
    log.write_bytes(whole + whole[:-9])
    records, skipped = scanned(log)
    assert (records[:1000], skipped) == (RECORDS * 200, {"damaged compression": 1})
    log.write_bytes(SAMPLE.read_bytes())
    with pytest.raises(TensetError, match=re.escape(f"{log}:1: damaged compression")):
        scanned(log)


def test_zstd_frames_may_end_anywhere(tmp_path):
    text = b"".join(b"%d\n" % (number**5) for number in range(3000))
    frames = [zstandard.compress(text[at : at + 777]) for at in range(0, len(text), 777)]
    (tmp_path / "x.zst").write_bytes(b"".join(frames))
    assert [line for _, line in log_lines(tmp_path / "x.zst")] == text.split()


def test_the_fast_way_to_split_lines_agrees_with_the_plain_one(tmp_path):
    pieces = [b"", b" ", b"\r", b"\xef\xbb\xbf", b"#", b"{", b'{"i": [["a"]], "v": "v0.6"}', b"x"]
    lines = [b"".join(parts) + b"\n" for parts in itertools.product(pieces, repeat=4)]
    (tmp_path / "log.json").write_bytes(b"".join(lines))
    plain = [(n, part) for n, line in enumerate(lines, 1) for part in _unjoined(line) if part]
    assert list(log_lines(tmp_path / "log.json")) == plain
