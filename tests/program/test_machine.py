import pytest

from tenset.errors import TensetError
from tenset.program.machine import machine_of
from tenset.program.target import parse_target


@pytest.mark.parametrize(
    ("text", "lanes", "registers", "cores"),
    [
        ("llvm", 4, 16, 24),
        ("llvm -keys=cpu -mcpu=core-avx2 ", 8, 16, 24),
        ("llvm -mcpu skylake-avx512", 16, 32, 24),
        ("llvm -mcpu=skylake-avx512 -mattr=-avx512f", 8, 16, 24),
        ("llvm -mattr=+fma,+avx2", 8, 16, 24),
        ("cuda -keys=cuda,gpu -arch=sm_75 -max_num_threads=1024 -model=k80", 32, 255, 13),
        ("cuda -arch=sm_90a -model=unknown", 32, 255, 132),
        ("metal -keys=metal,gpu -max_num_threads=1024", 32, 255, 8),
        ("opencl", 32, 255, 40),
        ("rocm -mcpu=gfx906", 64, 255, 60),
        ("llvm -mcpu=skylake-avx512 -model=platinum-8272", 16, 32, 16),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+neon -model=graviton2", 4, 32, 16),
    ],
)
def test_a_target_gives_lanes_registers_and_cores(text, lanes, registers, cores):
    machine = machine_of(parse_target(text), 24)
    assert (machine.lanes, machine.registers, machine.cores) == (lanes, registers, cores)


def test_a_target_survives_being_written():
    target = parse_target("llvm -mcpu=znver3 -model='my box'")
    assert parse_target(str(target)) == target and target.option("model") == "my box"


@pytest.mark.parametrize("text", ["", "llvm skylake", "llvm -model='open"])
def test_an_unreadable_target_is_refused(text):
    with pytest.raises(TensetError, match="write it like"):
        parse_target(text)
