import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.region import window

VARIABLES = i, j, k = Variable("i", 5), Variable("j", 4), Variable("k", 6)
GRID = dict(zip(VARIABLES, np.indices((5, 4, 6)), strict=True))
ON_INDEX = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": Index.at_most,
    "max": Index.at_least,
}
ON_ARRAYS = ON_INDEX | {"min": np.minimum, "max": np.maximum}

# Each is an index, and the values that plain arithmetic gives for it.
indices = st.recursive(
    st.sampled_from([(Index.of(variable), GRID[variable]) for variable in VARIABLES]),
    lambda parts: st.one_of(
        st.builds(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts, parts),
        st.builds(
            lambda a, name, n: (ON_INDEX[name](a[0], n), ON_ARRAYS[name](a[1], n)),
            parts,
            st.sampled_from(["+", "*", "min", "max"]),
            st.integers(-6, 12),
        ),
        st.builds(
            lambda a, name, n: (ON_INDEX[name](a[0], n), ON_ARRAYS[name](a[1], n)),
            parts,
            st.sampled_from(["//", "%"]),
            st.integers(1, 12),
        ),
    ),
    max_leaves=8,
)
seeded = settings(derandomize=True, deadline=None, max_examples=400)


@seeded
@given(indices)
def test_simplifying_keeps_the_value_and_bounds_it(pair):
    index, values = pair
    assert np.all(index.evaluate(GRID) == values)
    assert np.all(flatten([index], [1]).evaluate(GRID) == values)
    assert index.range[0] <= values.min() and values.max() <= index.range[1]


@seeded
@given(indices, st.integers(1, 30))
def test_a_window_holds_every_valid_value_and_stays_inside(pair, size):
    index, values = pair
    origin, extent = window([index], size, {i})
    for row in range(i.extent):
        start = origin.evaluate({i: row})
        valid = values[row][(values[row] >= 0) & (values[row] < size)]
        assert 0 <= start <= size - extent
        assert np.all((start <= valid) & (valid < start + extent))


def test_divisions_that_the_extents_decide_vanish():
    fused = Index.of(i) * 4 + Index.of(j)
    assert (fused // 4, fused % 4) == (Index.of(i), Index.of(j))


def test_flatten_undoes_unflatten():
    offset = Index.of(Variable("p", 120))
    for shape in itertools.permutations((2, 3, 4, 5)):
        assert flatten(unflatten(offset, shape), shape) == offset
