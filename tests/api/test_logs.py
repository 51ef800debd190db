import lzma
from pathlib import Path

import numpy as np
import pytest

import tenset

SAMPLE = Path(__file__).parents[1] / "records" / "samples" / "made-up-v1.json"
OLD = b'{"i": [["[\\"matmul\\", 8]", "llvm"], [[], []]], "r": [[1e-05], 0, 1, 2], "v": "v0.2"}\n'


def test_saving_gives_back_every_line_and_the_task_file(tmp_path):
    records = tenset.load_records(SAMPLE)
    tenset.save_records(tmp_path / "copy.json.xz", iter(records))
    assert lzma.decompress((tmp_path / "copy.json.xz").read_bytes()) == SAMPLE.read_bytes()
    again = tenset.load_records(tmp_path / "copy.json.xz")
    assert again == records
    assert [str(each.program()) for each in again] == [str(each.program()) for each in records]
    with pytest.raises(tenset.TensetError, match="exists already"):
        tenset.save_records(tmp_path / "copy.json.xz", records[:1])


def test_a_record_loads_without_its_task_and_damage_gives_a_warning(tmp_path):
    (tmp_path / "old.json").write_bytes(b"# by hand\n" + OLD + OLD[:30])
    with pytest.warns(UserWarning, match=r"old.json:3: not UTF-8 JSON"):
        (record,) = tenset.load_records(tmp_path / "old.json")
    assert (record.latency_seconds, record.target, record.steps) == (1e-5, "llvm", ())
    with pytest.raises(tenset.TensetError, match="no task file has the key"):
        record.program()
    tenset.save_records(tmp_path / "new.json", [record])
    assert (tmp_path / "new.json").read_bytes() == b"# by hand\n" + OLD


@pytest.mark.parametrize("read", [tenset.load_records, tenset.load_tasks, tenset.load_dataset])
def test_a_missing_file_is_named(read, tmp_path):
    with pytest.raises(tenset.TensetError, match="nothing"):
        read(tmp_path / "nothing")


def test_a_record_of_ansors_runs_again(public_cpu):
    log = min(public_cpu.glob("measure_records/*/*.json"))
    record = min(tenset.load_records(log), key=lambda each: each.latency_seconds)
    task, generator = record.task, np.random.default_rng(0)
    assert task in tenset.load_tasks(public_cpu / "network_info")
    arrays = [generator.random(shape, np.float32) for shape in task.inputs.values()]
    np.testing.assert_allclose(record.program()(*arrays), task.evaluate(*arrays), rtol=1e-3)
