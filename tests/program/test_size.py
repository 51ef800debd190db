"""Open sizes and indices of them keep their values, however they are simplified."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.program import size
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.size import Symbol, Undecided, bounds, is_at_most, replacing, size_of, value_of

A, B, C = (size_of(Symbol(number, name)) for number, name in enumerate("abc"))
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
values = st.tuples(*[st.sampled_from([0, 1, 2, 3, 5, 16, 31, 64, 97])] * 3).map(
    lambda numbers: dict(enumerate(numbers))
)
OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.sub, operator.mul)],
    (size.least, min),
    (size.greatest, max),
    (size.below, lambda a, b: int(a < b)),
    (size.equal, lambda a, b: int(a == b)),
    (lambda a, b: a // size.greatest(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: (a + b) // 4, lambda a, b: (a + b) // 4),
    (lambda a, b: (2 * a - 3) // 6 + b % 3, lambda a, b: (2 * a - 3) // 6 + b % 3),
]
trees = st.recursive(
    st.sampled_from([A, B, C, -3, 0, 1, 2, 8]),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)


def built(tree, numbers=None):
    if not isinstance(tree, tuple):
        return tree if numbers is None else value_of(tree, numbers)
    operation, *operands = tree
    return operation[numbers is not None](*(built(each, numbers) for each in operands))


@quick
@given(trees, values)
def test_a_size_has_the_value_of_plain_arithmetic(tree, numbers):
    result, expected = built(tree), built(tree, numbers)
    assert value_of(result, numbers) == expected
    assert bounds(result)[0] <= expected <= bounds(result)[1]
    assert replacing(lambda atom: numbers.get(getattr(atom, "number", None)))(result) == expected


@quick
@given(trees, trees, values)
def test_what_is_proved_is_true(first, second, numbers):
    assert not is_at_most(built(first), built(second)) or built(first, numbers) <= built(
        second, numbers
    )


def test_usual_sizes_have_one_form():
    assert ((A - 1) // 2 + 1 - 1) // 2 + 1 == (A + 3) // 4
    assert A * B * 384 // (B * 12 * 32) == A
    assert size.least(2 * ((A + 1) // 2) + 1, A + 2) == 2 * ((A + 1) // 2) + 1
    assert size.broadcast(size.broadcast(A, B), A, 1) == size.broadcast(B, A)
    assert size.equal(2 * A, 1) == 0


def test_a_comparison_that_depends_on_a_size_is_not_guessed():
    assert A + 1 > 0
    with pytest.raises(Undecided):
        max(A, B)


@quick
@given(st.permutations([A, B + 1, 3]), st.permutations([A * 3, B + 1]), values, st.data())
def test_an_index_through_an_open_reshape_names_the_same_element(old, new, numbers, data):
    numbers[0] += 1
    axes = [Variable(f"i{number}", extent) for number, extent in enumerate(new)]
    indices = unflatten(flatten(map(Index.of, axes), new), old)
    old, new = ([value_of(each, numbers) for each in shape] for shape in (old, new))
    at = [data.draw(st.integers(0, extent - 1)) for extent in new]
    point = {Variable(axis.name, n): x for axis, n, x in zip(axes, new, at, strict=True)}
    found = [index.with_sizes(lambda x: value_of(x, numbers)).evaluate(point) for index in indices]
    offset = at[0] * new[1] + at[1]
    assert found == [offset // (old[1] * old[2]), offset // old[2] % old[1], offset % old[2]]
