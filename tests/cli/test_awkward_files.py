"""Full disks, for which a limit on the size of files stands in, and names that are not UTF-8."""

import json
import os
import pickle
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import tenset
from tenset.backend.export import export
from tenset.errors import NoRoomError
from tenset.records.record import append_lines
from tenset.system.files import replacing
from tenset.system.worker import Worker
from tests.runtime import toy

SAMPLES = Path(__file__).parents[1] / "released" / "samples"
LOG = SAMPLES / "mixed.json"
ODD = os.fsdecode(b"caf\xe9")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def room_for(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "words",
    [
        ("report", LOG, "--output", "page.html"),
        ("records", "merge", LOG, "--out-file", "log.json.gz"),
        ("make-dataset", "--logs", LOG, "--min-sample-size", 1, "--out-file", "data.pkl"),
        ("train", "--dataset", SAMPLES / "dataset.pkl", "--out-file", "model.pkl"),
    ],
)
def test_a_command_without_room_names_its_output(call_tenset, words):
    assert call_tenset(*words).returncode == 0  # and so the featurizer's cache is written
    Path(words[-1]).unlink()
    before = set(Path().iterdir())
    with room_for(1000):
        run = call_tenset(*words)
    assert run.returncode == 1 and run.stderr.count("\n") == 1
    assert run.stderr.startswith(f"tenset: {words[-1]}: cannot be written (File too large); ")
    assert set(Path().iterdir()) == before


def test_a_log_that_cannot_grow_is_named():
    with pytest.raises(NoRoomError, match=r"^log\.json: .*too large"), room_for(1000):
        append_lines(Path("log.json"), [b"#" * 2000])


@pytest.mark.parametrize(
    ("room", "message"), [(8000, "the temporary folder "), (1 << 20, "cannot be written")]
)
def test_an_export_names_the_library_and_never_a_draft(room, message):
    executable = toy.executable(table_at=2 << 20)
    with (
        pytest.raises(NoRoomError, match=rf"^model\.so: {message}.*too large"),
        room_for(room),
        replacing(Path("model.so")) as draft,
    ):
        export(executable, draft)
    assert not list(Path().iterdir())


def test_a_full_disk_in_a_worker_is_no_failed_trial():
    worker = Worker("os")
    try:
        with pytest.raises(NoRoomError, match=r"temporary folder .*No space left.*TMPDIR"):
            worker.call(60, Path("/dev/full").write_text, "kernel")
    finally:
        worker.close()


def test_a_full_standard_output_is_named(run_tenset):
    run = run_tenset("networks", preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    assert run.returncode == 1 and run.stderr.count("\n") == 1
    assert "standard output: cannot be written (No space left on device)" in run.stderr


def test_a_name_that_is_not_utf_8_is_printed_and_comes_back_from_json(run_tenset, call_tenset):
    words = "report", LOG, "--output", f"{ODD}.html"
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    assert run_tenset(*words, env=strict).stdout == "Wrote caf\\xe9.html\n"
    assert Path(json.loads(call_tenset(*words, "--json").stdout)["output"]).is_file()
    assert "caf\\xe9: no such log" in call_tenset("report", ODD).stderr


def test_the_api_takes_any_name_that_a_file_can_have():
    tenset.save_records(f"{ODD}.json", tenset.load_records(LOG))
    assert len(tenset.load_records(os.fsencode(f"{ODD}.json"))) == 48
    export(toy.executable(), Path("model.so"))
    model = tenset.load(shutil.move("model.so", f"{ODD}.so"))
    assert pickle.loads(pickle.dumps(model)).inputs == model.inputs
    for function in (tenset.load, tenset.load_dataset):
        for name in ("a\0", "\ud800"):
            with pytest.raises(tenset.TensetError, match="no file's name can have"):
                function(name)
