"""Compiled functions must do what Python does, and kept code must never be stale."""

import itertools
import math
import runpy
from typing import Any, NamedTuple

import numpy as np
import pytest

from tenset.learning.features.compiler import machine_code
from tenset.learning.features.compiler.machine_code import Compiled

PAIR = np.dtype([("count", np.int64), ("share", np.float32), ("weight", np.float32)])


class Limits(NamedTuple):
    lowest: int
    scale: float


def _both(a: int, b: int) -> tuple[int, float]:
    return a // b, a / b


def _whole_numbers(pairs: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(pairs)):
        a, b = pairs[row, 0], pairs[row, -1]
        out[row, 0], out[row, 1] = _both(a, b)
        out[row, 2], out[row, 3], out[row, 4] = a % b, math.gcd(a, b), (a | b) & 6
        out[row, 5] = -2 < a <= b or not a
        for step in range(a, 0, b):
            if step % 3 == 0:
                continue
            if step == 5:
                break
            out[row, 6] += step


def _floats(pairs: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(pairs)):
        a, b = pairs[row, 0], pairs[row, 1]
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = a // b, a % b, min(a, b), max(a, b, 1)
        out[row, 4], out[row, 5] = a != b, 1 if a else -b
        out[row, 6] = math.ceil(a) + 10 * int(a) if a == a else 0


def _weigh(pair: Any, limits: Limits) -> None:
    pair.weight = pair.share * pair.share / 3 + pair.count * limits.scale


def _records(pairs: np.ndarray, limits: Limits) -> None:
    for pair in pairs:
        while pair.count > limits.lowest:
            pair.count -= 2
        _weigh(pair, limits)
    pairs[0] = pairs[-1]


def _divide(numbers: np.ndarray) -> None:
    numbers[0], numbers[1] = numbers[0] // numbers[2], numbers[1] // numbers[3]


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.pycache_prefix", str(tmp_path / "beside"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))


@pytest.mark.parametrize(
    ("function", "lefts", "rights"),
    [
        (_whole_numbers, range(-9, 10), [-4, -2, -1, 1, 3, 6]),
        (_floats, [-7.5, -1.0, 0.0, 1.0, 6.0, math.nan], [-2.0, 0.1, 0.0, 3.0, math.nan]),
    ],
)
def test_arithmetic_and_loops_are_pythons(function, lefts, rights):
    pairs = np.array([*itertools.product(lefts, rights)])
    ours, pythons = np.zeros((2, len(pairs), 7))
    Compiled(function)(pairs, ours)
    with np.errstate(all="ignore"):
        function(pairs, pythons)
    np.testing.assert_array_equal(ours, pythons)


def test_records_are_references_and_two_float32_fields_give_a_float32():
    pairs = np.array([(9, 0.3, 0), (8, 0.7, 0), (1, 0.1, 0)], PAIR)
    Compiled(_records)(pairs, Limits(4, 0.5))
    weights = (pairs["share"] ** 2).astype(float) / 3 + pairs["count"] * 0.5
    assert pairs["count"].tolist() == [1, 4, 1]
    assert pairs["weight"].tolist() == weights.astype(np.float32).tolist()


def test_a_division_that_the_cpu_would_trap_does_not_end_the_process():
    numbers = np.array([7, -(2**63), 0, -1])
    Compiled(_divide)(numbers)
    assert numbers[:2].tolist() == [0, -(2**63)]


def test_other_types_than_at_first_are_refused():
    divide = Compiled(_divide)
    divide(np.ones(4, np.int64))
    for numbers in (np.ones(4), np.ones(8, np.int64)[::2]):
        with pytest.raises(TypeError):
            divide(numbers)


@pytest.fixture
def result_of(tmp_path, monkeypatch):
    """Of a function that calls one in another file, and whether that took compiling."""
    translate, calls = machine_code.translate, []
    monkeypatch.setattr(machine_code, "translate", lambda *x: calls.append(1) or translate(*x))
    (tmp_path / "outer.py").write_text("def outer(out: list) -> None:\n    out[0] = inner()\n")

    def result(body, **numbers):
        (tmp_path / "inner.py").write_text(f"def inner() -> int:\n    {body}\n")
        inner = runpy.run_path(str(tmp_path / "inner.py"), numbers)["inner"]
        outer = runpy.run_path(str(tmp_path / "outer.py"), {"inner": inner})["outer"]
        calls.clear()
        Compiled(outer)(out := np.zeros(1, np.int64))
        return out[0], bool(calls)

    return result


def test_code_is_kept_until_a_callee_or_a_number_changes_or_it_is_damaged(result_of, tmp_path):
    assert [result_of("return N", N=1) for _ in range(2)] == [(1, True), (1, False)]
    assert result_of("return N", N=2) == (2, True)
    assert result_of("return -N", N=2) == (-2, True)
    (kept,) = tmp_path.rglob("*.code")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert result_of("return -N", N=2) == (-2, True)


def test_a_read_only_install_keeps_it_with_the_user_or_nowhere(result_of, tmp_path, monkeypatch):
    (tmp_path / "beside").touch()  # so that not even root can make a folder there
    assert [result_of("return 1") for _ in range(2)] == [(1, True), (1, False)]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "beside"))
    assert [result_of("return 1") for _ in range(2)] == [(1, True), (1, True)]


@pytest.mark.parametrize("body", ["return [1][0]", "x = 1; x = 0.5", "return 0.5"])
def test_what_it_cannot_compile_is_named_by_its_line(result_of, body):
    with pytest.raises(SyntaxError, match=r"inner\.py, line 2"):
        result_of(body)
