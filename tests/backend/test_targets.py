import os
import platform
import re

import pytest

from tenset.backend import targets
from tenset.errors import TensetError
from tenset.program.machine import machine_of
from tenset.program.target import Target
from tenset.runtime.cores import default_threads, usable_cores, usable_cpus
from tenset.runtime.instructions import INSTRUCTION_SETS, SPARE_SETS

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")


def quota_in(folder):
    return {f"{folder}/cpu.cfs_quota_us": "250000", f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cpus", "groups", "files", "cores"),
    [
        (range(16), "0::/", {"cpu.max": "max 100000"}, 8),
        ([0, 8, 1], "0::/", {}, 2),
        (range(16), "0::/", {"cpu.max": "50000 100000"}, 1),
        (range(16), "0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (range(16), "2:cpu,cpuacct:/docker/1\n1:cpuset:/",
         {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (range(16), "1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 8),
        (range(16), "2:cpu,cpuacct:/a", quota_in("cpu,cpuacct/a"), 2),
        (range(16), "2:cpuacct,cpu:/docker/1", quota_in("cpu,cpuacct"), 2),
        (range(16), "2:cpu,cpuacct:/pod/a", quota_in("elsewhere/a"), 2),
    ],
)  # fmt: skip
def test_threads_are_the_least_of_cores_affinity_and_quota(tmp_path, cpus, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = groups
    files["proc/self/mountinfo"] = (
        "37 36 0:33 /pod /sys/fs/cgroup/elsewhere rw shared:9 - cgroup cgroup rw,cpu,cpuacct"
    )
    for cpu in range(16):
        siblings = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        files[siblings] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(set(cpus), tmp_path) == cores


def test_hyperthreads_and_part_of_a_cpu_can_run_a_thread():
    files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "250000 100000"}
    assert usable_cpus(set(range(16)), read=lambda path: files.get(str(path), "")) == 3
    assert usable_cpus({0, 8}, read=lambda path: "0,8" * ("topology" in path.parts)) == 2


def test_the_host_runs_its_own_target():
    target = targets.host_target()
    assert 1 <= default_threads() <= len(os.sched_getaffinity(0))
    assert target.option("model")
    assert not targets.missing_features(target)
    for text in (None, "native", "llvm -mcpu=native", str(target)):
        assert targets.resolve_target(text) == target


@on_x86
@pytest.mark.parametrize(
    ("cpu", "has_avx512", "lanes"),
    [("skylake-avx512", False, 8), ("znver3", True, 16), ("a-future-cpu", False, 8)],
)
def test_the_host_target_follows_the_features_not_the_name(monkeypatch, cpu, has_avx512, lanes):
    features = dict.fromkeys(
        ["avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl"], has_avx512
    )
    monkeypatch.setattr(targets, "_host_features", lambda: features | {"avx2": True, "fma": True})
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: cpu)
    target = targets.host_target.__wrapped__()
    assert machine_of(target, 1).lanes == lanes
    assert ("avx512f" in targets.required_features(target)) == has_avx512
    assert not targets.missing_features(target)


@on_x86
@pytest.mark.parametrize(
    ("text", "lanes"),
    [
        ("llvm", 4),
        ("llvm -mcpu=skylake-avx512", 16),
        ("llvm -mcpu=skylake_avx512", 16),
        ("llvm -mcpu=skylake-avx512 -mattr=-avx2", 8),
        ("llvm -keys=cpu -libs=mkl -link-params=0 -mcpu=core-avx2 -model=e5-2673", 8),
        ("llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon -model=graviton2", 4),
    ],
)
def test_tensets_strings_work_as_typed(text, lanes):
    import tvm

    target = targets.resolve_target(text)
    assert machine_of(target, 1).lanes == lanes
    assert target.option("model") == (text.partition("-model=")[2] or targets._host_model())
    compiled_for = tvm.target.Target(targets.tvm_target(target))
    assert compiled_for.attrs.get("mcpu", "") == target.option("mcpu")


@pytest.mark.parametrize(
    ("brand", "generation", "name"),
    [
        (" Intel(R) Xeon(R) Platinum 8124M CPU @ 3.00GHz", "x", "intel-xeon-platinum-8124m"),
        (" AMD EPYC 7452 32-Core Processor", "znver2", "amd-epyc-7452"),
        (" AMD EPYC", "znver4", "amd-epyc-znver4"),
        (" Intel(R) Xeon(R) CPU @ 2.20GHz", "broadwell", "intel-xeon-broadwell"),
        ("", "neoverse-n1", "neoverse-n1"),
    ],
)
def test_cpus_of_different_generations_are_different_machines(brand, generation, name):
    assert targets._model_name(brand, generation) == name


@on_x86
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuda -model=t4", "CPUs only"),
        ("skylake", "kind must be llvm"),
        ("llvm -mcpu=skylake-avx521", "did you mean skylake-avx512"),
        ("llvm -mcpu=pentium", "32-bit"),
        ("llvm -mcup=skylake", "no option -mcup"),
        ("llvm -mattr=avx2", "with its sign"),
        ("llvm -mattr=+avx2,+neon", "feature called 'neon'"),
        ("llvm -mtriple=riscv64-linux-gnu", "cannot compile for 'riscv64'"),
        ("llvm -mtriple=arm64-apple-darwin", "Linux"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "no aarch64 CPU"),
    ],
)
def test_a_bad_target_gets_one_line(capfd, text, message):
    with pytest.raises(TensetError, match=message):
        targets.resolve_target(text)
    assert capfd.readouterr().err == ""


@on_x86
def test_only_what_kernels_can_use_is_missed(monkeypatch):
    monkeypatch.setattr(targets, "_host_features", lambda: {"aes": False, "avx512vl": False})
    assert targets.missing_features(targets.resolve_target("llvm -mcpu=skx")) == ["avx512vl"]
    assert targets.missing_features(targets.resolve_target("llvm -mtriple=aarch64-linux")) == [
        "aarch64"
    ]


ARM = "llvm -mtriple=aarch64-linux-gnu"


def sets_of(text):
    return set(targets.required_features(targets.resolve_target(text)))


@on_x86
@pytest.mark.parametrize(
    ("text", "older"),
    [
        ("llvm -mcpu=znver5", "llvm -mcpu=skylake-avx512"),
        ("llvm -mcpu=graniterapids", "llvm -mcpu=znver4"),
        ("llvm -mcpu=znver3", "llvm -mcpu=haswell"),
        ("llvm -mcpu=alderlake", "llvm -mcpu=znver1"),
        ("llvm -mcpu=bdver4", "llvm -mcpu=haswell"),
        ("llvm -mcpu=btver2", "llvm -mcpu=haswell -mattr=-avx2,-fma,-bmi2"),
        (f"{ARM} -mcpu=neoverse-n1", f"{ARM} -mcpu=cortex-a53"),
    ],
)
def test_code_needs_no_more_than_another_cpu_of_its_width_has(text, older):
    assert sets_of(text) == sets_of(older)


@on_x86
def test_what_kernels_gain_from_or_the_user_names_stays_and_is_listed():
    assert "fma4" in sets_of("llvm -mcpu=bdver1")
    assert "avx512vnni" in sets_of("llvm -mcpu=znver4 -mattr=+avx512vnni")
    assert sets_of(f"{ARM} -mcpu=ampere1b") == {"cssc"}
    assert sets_of(f"{ARM} -mattr=+v9.6a,+sve2p2") == {"fullfp16", "sve", "sve2", "cssc"}


@pytest.mark.parametrize("architecture", INSTRUCTION_SETS)
def test_for_every_cpu_llvm_may_use_only_listed_sets_and_keeps_its_tuning(architecture):
    import tvm
    from tvm.target import codegen

    assert codegen.llvm_version_major() == 22, "sort the new LLVM's sets into instructions.py"
    bare = Target("llvm").with_options(mtriple=f"{architecture}-linux-gnu")
    listed, spare = set(INSTRUCTION_SETS[architecture]), set(SPARE_SETS[architecture])
    for name in listed | spare:
        assert name in targets._llvm_features(bare.with_options(mattr=f"+{name}"))
    for cpu in map(str, codegen.llvm_get_cpu_archlist(targets._as_tvm(bare))):
        target = bare.with_options(mcpu=cpu)
        compiled_for = tvm.target.Target(targets.tvm_target(target))
        used = set(map(str, codegen.llvm_get_cpu_features(compiled_for)))
        assert used & (listed | spare) == set(targets.required_features(target)), cpu
        lost = targets._llvm_features(target) - used - spare
        # Those that build on a spare set go with it. LLVM makes Oryon's family one of them.
        assert all(re.match(r"v[89]|sme|fp8|oryon", name) for name in lost), (cpu, lost)


@on_x86
def test_a_machines_target_still_names_every_set_that_it_hides():
    features = set(INSTRUCTION_SETS["x86_64"])
    assert str(targets.target_for("x86_64-linux-gnu", "znver4", features)) == "llvm -mcpu=znver4"
    hiding = targets.target_for("x86_64-linux-gnu", "znver4", features - {"gfni", "sse4a"})
    assert str(hiding) == "llvm -mcpu=znver4 -mattr=-gfni,-sse4a"
