import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.loopback import HOST, free_port, start, stop, wait_for_port
from tenset.cli import main
from tenset.records.folders import NETWORK_INFO
from tests.measure.small_dataset import (
    dump_small_tasks,
    measured,
    unmeasured,
    write_task_of_few_programs,
)

# Ray's switch for loopback forbids a second node, so `ray start` alone is told that it is off.
ON_LOOPBACK = f"""from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "{HOST}"
main()"""
RAY = [sys.executable, "-c", ON_LOOPBACK, "start", "--block", "--disable-usage-stats"]
SMALL = ["--object-store-memory", 80 << 20, "--node-ip-address", HOST]
SMALL += ["--include-log-monitor", "false"]


class Cluster:
    """A head without CPUs, on loopback. Its nodes work in a folder of their own."""

    def __init__(self, home):
        # Without this file, Ray asks cloud providers where it is, even with its statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": str(home),
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        self.address, self.nodes = f"{HOST}:{free_port()}", []

    def add_head(self):
        port = int(self.address.partition(":")[2])
        self._start("--head", "--port", port, "--num-cpus", 0, "--include-dashboard", "false")
        wait_for_port(port)
        self._wait_for_nodes()

    def _start(self, *flags):
        self.nodes.append(
            start("env", "-C", self.environment["HOME"], *RAY, *SMALL, *flags, env=self.environment)
        )

    def add_node(self):
        self._start("--address", self.address, "--num-cpus", 1)
        self._wait_for_nodes()

    def _wait_for_nodes(self):
        """Two that start together take the same socket."""
        wanted = len(self.nodes)
        script = f"""import ray, time
ray.init("{self.address}")
while sum(node["Alive"] for node in ray.nodes()) != {wanted}: time.sleep(0.1)"""
        subprocess.run([sys.executable, "-c", script], env=self.environment, check=True, timeout=60)

    def kill(self, node):
        family = psutil.Process(node.pid).children(recursive=True) if node.poll() is None else []
        stop(node)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def run(self, *words):
        command = [
            sys.executable,
            "-m",
            "tenset",
            *map(str, words),
            "--ray",
            self.address,
            "--json",
        ]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=self.environment)


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, as sockets' paths must be
        cluster = Cluster(Path(home))
        try:
            cluster.add_head()
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                cluster.kill(node)


def result_of(run):
    output, messages = run.communicate(timeout=400)
    assert run.returncode == 0, messages
    return json.loads(output), messages


def test_killing_a_node_loses_and_repeats_nothing_and_the_dataset_is_the_local_one(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    dump_small_tasks(24)
    cluster.add_node()
    cluster.add_node()
    run = cluster.run("measure-programs", "--batch-size", 2)
    while not measured() and run.poll() is None:
        time.sleep(0.05)
    cluster.kill(cluster.nodes[1])
    result, messages = result_of(run)
    assert (result["records"], result["failed"]) == (24, 0) and "a machine was lost" in messages
    assert measured() == unmeasured()

    aside = (small := NETWORK_INFO / "small.tasks").rename("small.tasks")
    write_task_of_few_programs()
    assert result_of(cluster.run("collect"))[0]["records"] > 0
    aside.rename(small)
    assert len(set(measured())) == len(measured()) > 24

    # Its tasks have to be inferred, from a file that the nodes do not see.
    shutil.copytree(
        Path(__file__).parents[1] / "records/samples/relay",
        "dataset/measure_records/old",
        ignore=shutil.ignore_patterns("*.pkl*"),
    )
    spread, _ = result_of(
        cluster.run("make-dataset", "--min-sample-size", 1, "--out-file", "ray.pkl")
    )
    assert main(["make-dataset", "--min-sample-size", "1"]) == 0
    assert (
        spread["inferred_tasks"]
        and Path("ray.pkl").read_bytes() == Path("dataset.pkl").read_bytes()
    )


def test_a_cluster_that_is_not_there_is_named(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["collect", "--ray", f"{HOST}:{free_port()}"]) == 1
    assert "cannot be reached" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["collect", "--ray", "auto"]) == 1
    assert "pip install 'tenset[ray]'" in capsys.readouterr().err
