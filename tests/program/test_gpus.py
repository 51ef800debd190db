"""The table of architectures, against what NVIDIA's toolkit has."""

import itertools
import shutil
import subprocess

import pytest

from tenset.backend.cuda.nvcc import find_nvcc
from tenset.program.gpus import GPUS, capability_of, gpu_for

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
BLOCKS = [*itertools.product((32, 96, 256, 1024), (16, 40, 64, 168), (0, 5000, 49152))]


def compiled_for():
    return [gpu for gpu in GPUS.values() if gpu.capability in find_nvcc().capabilities]


@needs_nvcc
def test_occupancy_is_that_of_nvidias_calculator(tmp_path):
    """It has its own limits on blocks and shared memory, and gives -1 for more memory than that."""
    cases = [(gpu, block) for gpu in compiled_for() for block in BLOCKS]
    calls = "".join(
        f"show({gpu.capability}, {gpu.resident_threads}, {gpu.shared_bytes}, {str(block)[1:]};"
        for gpu, block in cases
    )
    more = "".join(
        f"show({gpu.capability}, 2048, {gpu.shared_bytes + 1}, 32, 16, 0);"
        for gpu in compiled_for()
    )
    (tmp_path / "a.cpp").write_text("""
#include <cuda_occupancy.h>
#include <stdio.h>
void show(int capability, int resident, int shared, int threads, int registers, int bytes) {
  cudaOccDeviceProp gpu;
  gpu.computeMajor = capability / 10, gpu.computeMinor = capability % 10;
  gpu.maxThreadsPerBlock = 1024, gpu.maxThreadsPerMultiprocessor = resident, gpu.warpSize = 32;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536, gpu.numSms = 1;
  gpu.sharedMemPerBlock = gpu.sharedMemPerBlockOptin = 49152;
  gpu.sharedMemPerMultiprocessor = shared;
  gpu.reservedSharedMemPerBlock = capability >= 80 ? 1024 : 0;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.sharedSizeBytes = bytes;
  cudaOccDeviceState state;
  cudaOccResult result;
  int failed = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, 0);
  printf("%d ", failed ? -1 : result.activeBlocksPerMultiprocessor);
}
int main() { """ + calls + more + "}")  # fmt: skip
    subprocess.run(["nvcc", "-cudart=none", "a.cpp"], cwd=tmp_path, check=True)
    theirs = [*map(int, subprocess.check_output([tmp_path / "a.out"]).split())]
    ours = [gpu.blocks_at_once(*block) for gpu, block in cases]
    assert theirs == ours + [-1] * len(compiled_for())


@needs_nvcc
def test_ptxas_takes_so_many_resident_threads_and_no_more(tmp_path):
    for gpu in compiled_for():
        name, most = f"sm_{gpu.capability}", gpu.resident_threads // 256
        version = "9.0" if find_nvcc().version >= 13000 else "8.0"
        entries = (
            f".entry {entry}() .maxntid 256,1,1 .minnctapersm {blocks} {{ ret; }}\n"
            for entry, blocks in (("fitting", most), ("crowded", most + 1))
        )
        head = f".version {version}\n.target {name}\n.address_size 64\n"
        (tmp_path / "a.ptx").write_text(head + "".join(entries))
        command = ["nvcc", "-cubin", f"-arch={name}", "a.ptx"]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
        assert "crowded is out of range" in said and "fitting" not in said, (name, said)


def test_a_block_with_the_most_registers_fits_and_no_larger_one():
    for gpu, threads in itertools.product(GPUS.values(), (288, 384, 448, 1000, 1024)):
        most = gpu.most_registers(threads)
        assert gpu.blocks_at_once(threads, most, 0) == 1 > gpu.blocks_at_once(threads, most + 1, 0)


def test_an_architecture_that_the_table_lacks_is_taken_for_the_one_before():
    names = "sm_100", "sm_120a", "sm_101", "sm_130", "sm_52", ""
    assert [gpu_for(name).capability for name in names] == [100, 120, 100, 121, 75, 75]
    assert [*map(capability_of, ("sm_9", "90", "sm_90x", "sm_90f"))] == [0, 0, 0, 90]
