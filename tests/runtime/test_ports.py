import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.runtime.ports import Port, conform


@pytest.mark.parametrize(
    ("dtype", "advice"),
    [
        ("uint8", "scale it to whole numbers from 0 to 255, and convert it"),
        ("int16", "scale it to whole numbers from -32768 to 32767, and convert it"),
        ("int64", "convert it"),
        ("bfloat16", "pass its bits as uint16"),
    ],
)
def test_advice_for_another_type_does_not_lose_the_values(dtype, advice):
    with pytest.raises(TensetError, match=f"not {dtype}; {advice}"):
        conform(Port("pixels", (2,), dtype), np.float32([0.2, 0.9]))
