import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.ulps import FUNCTIONS, every, largest_errors

PAGE = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
EDGES = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -1, 88.72283, 88.72284, -103.9, 1e-45])


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_the_error_is_within_what_the_manual_states(operator):
    stated = re.search(rf"^\| `{operator}` \| (\d+) \| (\d+) \|$", PAGE, re.MULTILINE).groups()
    blocks = [*every(8191), np.linspace(-110, 90, 1 << 16, dtype=np.float32), EDGES]
    for measured, bound in zip(largest_errors(operator, blocks), map(int, stated), strict=True):
        assert bound / 4 <= measured <= bound
