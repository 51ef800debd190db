import contextlib
import io
import json
import random
import shutil
import socket
import stat
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import requests
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tenset.cli import main
from tenset.errors import TensetError
from tenset.records.download import archive, drive
from tenset.records.download.folder import claimed

LOG = "dataset_cpu/measure_records/e5-2673/([0a,1,2],llvm).json"
LARGE = random.Random(0).randbytes(1_500_000)  # several of gdown's chunks
QUOTA_PAGE = b'<p class="uc-error-subcaption">Too many users have downloaded this file.</p>'


def zipped(*entries):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in entries:
            file.writestr(name, data)
    return content.getvalue()


def names():
    return sorted(path.name for path in Path().iterdir())


class Drive(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        self.send_response(206 if start else 200)
        if server.is_attachment:
            self.send_header("Content-Disposition", 'attachment; filename="any.zip"')
        if start:
            size = len(server.body)
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(server.body[start : server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Takes every request that is meant for Drive, so that none leaves this machine."""
    server = HTTPServer(("127.0.0.1", 0), Drive)
    server.body, server.cut, server.is_attachment = zipped((LOG, LARGE)), None, True
    server.requests, server.port = [], server.server_port
    request = requests.Session.request

    def local_request(session, method, url, **options):
        session.trust_env = False  # no proxy
        local = urlsplit(url)._replace(scheme="http", netloc=f"127.0.0.1:{server.port}")
        return request(session, method, local.geturl(), **options)

    monkeypatch.setattr(requests.Session, "request", local_request)
    monkeypatch.setattr(drive, "RETRIES", 0)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["download", "cpu", *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_fetches_unpacks_and_links_once(server, capfd):
    for _ in range(2):
        assert main(["download", "cpu", "--json"]) == 0
        assert json.loads(capfd.readouterr().out) == {"folder": "dataset_cpu", "linked": True}
    assert server.requests == [(f"/uc?id={drive.DRIVE_IDS['cpu']}", 0)]
    assert Path(LOG.replace("dataset_cpu", "dataset")).read_bytes() == LARGE
    assert names() == ["dataset", "dataset_cpu", "dataset_cpu_v3.3.zip"]


def test_a_cut_download_resumes(server, refusal):
    server.cut = 1_200_000
    assert "run the command again to resume" in refusal()
    (part,) = Path().iterdir()
    kept_bytes, server.cut = part.stat().st_size, None
    assert main(["download", "cpu"]) == 0
    assert server.requests[-1][1] == kept_bytes > 0
    assert Path(LOG).read_bytes() == LARGE


@pytest.mark.parametrize("is_attachment", [False, True])
def test_over_quota_says_what_to_do_and_keeps_no_page(server, refusal, is_attachment):
    server.body, server.is_attachment = QUOTA_PAGE, is_attachment
    message = refusal()
    assert "quota" in message and "--archive" in message and drive.DRIVE_IDS["cpu"] in message
    assert names() == []


@pytest.mark.parametrize("retries", [0, 1])
def test_offline_says_what_to_do(server, refusal, monkeypatch, retries):
    monkeypatch.setattr(drive, "RETRIES", retries)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.port = deaf.getsockname()[1]
        message = refusal()
    assert "cannot be reached" in message and "--archive" in message


def test_a_given_archive_needs_no_network_and_gives_only_its_folder(server):
    Path("my [copy].zip").write_bytes(zipped((LOG, "x"), ("__MACOSX/._dataset_cpu", "")))
    assert main(["download", "cpu", "--archive", "my [copy].zip"]) == 0
    assert names() == ["dataset", "dataset_cpu", "my [copy].zip"]
    assert server.requests == []


def link_entry():
    entry = zipfile.ZipInfo("dataset_cpu/link")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


BAD_ARCHIVES = {
    "cut": (zipped((LOG, "x"))[:-30], "not a whole"),
    "changed": (zipped((LOG, LARGE)).replace(LARGE[900:920], bytes(20)), "Bad CRC"),
    "gpu": (zipped((LOG.replace("cpu", "gpu"), "x")), "the cpu or the gpu one"),
    "parent": (zipped((LOG, "x"), ("dataset_cpu/../../out", "x")), "leads out"),
    "absolute": (zipped((LOG, "x"), ("/dataset_cpu/out", "x")), "leads out"),
    "link": (zipped((LOG, "x"), (link_entry(), "..")), "is a link"),
    "clash": (zipped((LOG, "x"), (f"{LOG}/inner", "x")), "two entries"),
}


@pytest.mark.parametrize("case", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_and_leaves_nothing(refusal, case):
    content, cause = BAD_ARCHIVES[case]
    Path("bad.zip").write_bytes(content)
    message = refusal("--archive", "bad.zip")
    assert "bad.zip" in message and cause in message
    assert names() == ["bad.zip"]


def test_a_missing_archive_is_not_fetched_instead(server, refusal):
    assert "typo.zip: is not a file" in refusal("--archive", "typo.zip")
    assert server.requests == []


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.integers(0, 10_000), st.integers(1, 255))
def test_any_changed_byte_is_refused_or_harmless(position, flip):
    content = bytearray(zipped((zipfile.ZipInfo(LOG), "record\n" * 9)))
    content[position % len(content)] ^= flip
    Path("a.zip").write_bytes(content)
    with contextlib.suppress(TensetError):
        archive.unpack(Path("a.zip"), "dataset_cpu", lambda *_: None)
        assert Path(LOG).read_text() == "record\n" * 9
        shutil.rmtree("dataset_cpu")
    assert names() == ["a.zip"]


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_UNPACKED_BYTES"])
def test_limits(refusal, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 1)
    Path("a.zip").write_bytes(zipped((LOG, "x"), (f"{LOG}2", "x")))
    assert "over the limit" in refusal("--archive", "a.zip")


def test_a_small_disk_stops_the_download_and_the_unpacking(server, refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "the rest of the download needs 1 MB" in refusal()
    Path("a.zip").write_bytes(server.body)
    assert "unpacking needs 2 MB" in refusal("--archive", "a.zip")


def test_an_interrupted_unpacking_is_never_taken_for_whole(server):
    def interrupt(*_):
        assert not Path("dataset_cpu").exists()
        shutil.copytree(".dataset_cpu.unpacking", "killed")
        raise KeyboardInterrupt

    Path("a.zip").write_bytes(server.body)
    with pytest.raises(KeyboardInterrupt):
        archive.unpack(Path("a.zip"), "dataset_cpu", interrupt)
    assert names() == ["a.zip", "killed"]
    Path("killed").rename(".dataset_cpu.unpacking")
    assert main(["download", "cpu", "--archive", "a.zip"]) == 0
    assert Path(LOG).read_bytes() == LARGE
    assert names() == ["a.zip", "dataset", "dataset_cpu"]


def test_a_second_run_waits_its_turn(refusal):
    with claimed(Path("dataset_cpu")):
        assert "another run" in refusal()


@pytest.mark.parametrize("is_link", [False, True])
def test_the_users_dataset_stays(capfd, is_link):
    if is_link:
        Path("mine").mkdir()
        Path("dataset").symlink_to("mine")
    Path("dataset/measure_records").mkdir(parents=True)
    assert main(["download", "cpu", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["linked"] is False
    assert list(Path("dataset/measure_records").iterdir()) == []


def test_a_folder_in_the_way_stops_it_before_the_download(server, refusal):
    Path("dataset_cpu").mkdir()
    assert "is in the way" in refusal()
    assert server.requests == []


def test_the_link_follows_the_last_download(server):
    assert main(["download", "cpu"]) == 0
    server.body = zipped((LOG.replace("cpu", "gpu"), "x"))
    assert main(["download", "gpu"]) == 0
    assert Path("dataset").readlink() == Path("dataset_gpu")
    assert Path(LOG).read_bytes() == LARGE
