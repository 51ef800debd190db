"""One library with a build for each of several targets."""

import dataclasses
import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tenset
from tenset.backend.executable import Call, Place
from tenset.backend.export import export
from tenset.backend.joined_weights import join_weights
from tenset.backend.storage import aligned
from tenset.measure.devices.emulated import emulated_outputs
from tenset.runtime.manifest import format_manifest, parse_manifest
from tests.runtime import toy
from tests.runtime.toy import IDS, X

CPUS = "x86-64-v2", "x86-64-v4", "x86-64-v3"  # the seed of each one's table is its place here
SHARED_BYTES = 1 << 20
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its builds differ in their results, which therefore tell which one ran."""
    shared, builds = np.random.default_rng(0).integers(0, 256, SHARED_BYTES, np.uint8), []
    for seed, cpu in enumerate(CPUS):
        build = toy.executable(seed, f"llvm -mcpu={cpu}", table_at=SHARED_BYTES)
        builds.append(dataclasses.replace(build, weights=[(0, shared), *build.weights]))
    export(builds[0], path := tmp_path_factory.mktemp("fleet") / "model.so", builds[1:])
    return path


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_each_cpu_gets_the_best_build_that_it_can_run(path, monkeypatch):
    for cpu, seed in {"Nehalem": 0, "SandyBridge": 0, "Haswell": 2, "Haswell,-xsave": 0}.items():
        monkeypatch.setenv("QEMU_CPU", cpu)
        (y,) = emulated_outputs(path, "x86_64", [IDS, X], 1)
        np.testing.assert_allclose(y, toy.expected(seed=seed), rtol=1e-6)
    monkeypatch.setenv("QEMU_CPU", "core2duo")
    with pytest.raises(tenset.TensetError, match=r"lacks sse4\.1, sse4\.2, popcnt, which"):
        emulated_outputs(path, "x86_64", [IDS, X], 1)


@on_x86
def test_python_knows_the_build_and_features_can_be_hidden(path, tmp_path, monkeypatch):
    best = int("avx512vl" in Path("/proc/cpuinfo").read_text()) or 2
    for hidden, seed in {"avx": 0, "avx512f": 2, "avx512f, fma": 0, "av,x": best}.items():
        monkeypatch.setenv("TENSET_DISABLE_CPU_FEATURES", hidden)
        for huge_pages in (False, True):
            model = tenset.load(
                shutil.copy(path, tmp_path / f"{hidden}{huge_pages}"), huge_pages=huge_pages
            )
            assert model.target == f"llvm -mcpu={CPUS[seed]}"
            np.testing.assert_allclose(model(IDS, X), toy.expected(seed=seed), rtol=1e-6)
    monkeypatch.setenv("TENSET_DISABLE_CPU_FEATURES", "sse3")
    with pytest.raises(tenset.TensetError, match="unset TENSET_DISABLE_CPU_FEATURES"):
        tenset.load(path)


@on_x86
def test_equal_weights_are_stored_once_and_a_build_checks_only_its_own(path, tmp_path, monkeypatch):
    content = path.read_bytes()
    assert SHARED_BYTES < len(content) < 1.5 * SHARED_BYTES
    (tmp_path / "bad.so").write_bytes(content.replace(toy.table(0).tobytes(), bytes(320)))
    assert tenset.load(shutil.copy(tmp_path / "bad.so", tmp_path / "same.so"))(IDS, X).any()
    monkeypatch.setenv("TENSET_DISABLE_CPU_FEATURES", "avx")
    with pytest.raises(tenset.TensetError, match="damaged weights"):
        tenset.load(tmp_path / "bad.so")(IDS, X)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.lists(st.sampled_from([0, 1, 5, 64, 65, 200])), min_size=2, max_size=4))
def test_each_call_finds_its_weight_in_a_span_of_its_build(lengths):
    builds = []
    for own in lengths:
        offsets = np.cumsum([0, *map(aligned, own)]).tolist()
        weights = [(at, np.full(n, n, np.uint8)) for at, n in zip(offsets, own, strict=False)]
        calls = tuple(Call("", None, (Place("weights", at),)) for at, _ in weights)
        fields = {"weights": weights, "weights_bytes": offsets[-1], "calls": calls}
        builds.append(dataclasses.replace(toy.executable(), **fields))
    joined = join_weights(builds)
    stored = dict(joined.weights)
    assert sorted(map(len, stored.values())) == sorted({n for own in lengths for n in own} - {0})
    for number, (own, build) in enumerate(zip(lengths, joined.builds, strict=True)):
        spans = [span for span, readers in joined.readers.items() if number in readers]
        assert sum(span.size_bytes for span in spans) == sum(map(aligned, set(own)))
        for n, (_, at) in zip(own, (call.places[0] for call in build.calls), strict=True):
            assert not n or len(stored[at]) == n
            assert not n or any(span.offset <= at <= sum(span) - n for span in spans)


def test_the_sample_of_format_3_is_read_whole():
    text = (Path(__file__).parents[1] / "runtime" / "manifest_v3.json").read_bytes()
    builds = parse_manifest(text)
    assert [build.target for build in builds] == ["llvm -mcpu=x86-64-v3", "llvm -mcpu=x86-64-v2"]
    assert builds[1].onnx["custom_metadata_map"] == {"labels": "cat\ndog"}
    assert json.loads(format_manifest(*builds)) == json.loads(text)
