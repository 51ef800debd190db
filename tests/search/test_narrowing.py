"""Limits for programs that serve other sizes too."""

import pytest

from tenset.program.machine import machine_of
from tenset.program.target import parse_target
from tenset.search.narrowing import Narrowing
from tenset.search.space import Space
from tests.models_for_tests import main_task


@pytest.mark.parametrize(
    ("cores", "is_open", "narrowest"), [(2, True, 32), (2, False, 16), (64, True, 16)]
)
def test_open_rows_get_panels_of_two_vectors_unless_cores_would_idle(cores, is_open, narrowest):
    task = main_task("float[40,512] x", "y = MatMul(x, w)", w=(512, 1024))
    machine = machine_of(parse_target("llvm -mcpu=znver4"), cores)
    space = Space(task, machine, 0)
    space.narrowed = Narrowing(task, machine, is_open)
    assert min(space.sample().choices["tile"][1] for _ in range(300)) == narrowest
