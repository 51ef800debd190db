import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.runtime.arguments import Signature
from tenset.runtime.ports import Port

PORTS = [Port(name, (), "float32") for name in ("x", "out")]


def test_an_input_called_out_comes_before_the_argument():
    bind = Signature(PORTS, {}).bind
    assert bind([1], {"out": 2}) == bind([{"x": 1}], {"out": 2}) == ([1, 2], None)
    assert bind([1, 2], {"out": 3}) == bind([{"x": 1, "out": 2}], {"out": 3}) == ([1, 2], 3)


def test_a_value_that_was_compiled_in_may_be_passed_in_any_precision():
    bind = Signature(PORTS[:1], {"speed": float(np.float32(0.1))}).bind
    for value in (0.1, np.float32([0.1])):
        assert bind([1], {"speed": value}) == ([1], None)
    for value in (0.2, "fast", [0.1, 0.1]):
        with pytest.raises(TensetError, match="'speed' was fixed at"):
            bind([1], {"speed": value})
