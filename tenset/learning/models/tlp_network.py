"""TLP's network in NumPy: steps as rows of numbers, and their scores.

Two layers encode each step. One layer of self-attention lets the steps see each other, two residual
layers and a head follow, and a program's score is the sum of its steps'.
"""

import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tenset.learning.models.arrays import Arrays
from tenset.program.steps import Steps

HEADS = 8
_MOST_STEPS, _NUMBERS = 64, 12  # of a program, and of a step; the rest are cut off
# Released models depend on this order. Any other word, such as MetaSchedule's, shares a column.
_WORDS = (
    "SP FSP FFSP RE FU SA CA CR CI CHR CHW RF AN1 AN2 AN3 auto_unroll_max_step shift_tail prefetch "
    "running_softmax query_tile jobs"
).split()
_COLUMNS, _VOCABULARY = {word: at for at, word in enumerate(_WORDS)}, 32
WIDTH = _VOCABULARY + _NUMBERS + 1  # the last is the step's place


def _numbers(values: Sequence[Any]) -> Iterator[float]:
    for value in values:
        if isinstance(value, int | float):
            yield value
        elif isinstance(value, list | tuple):
            yield from _numbers(value)


def _row(step: Sequence[Any]) -> list[float]:
    """Its word's column, and its numbers. A split's innermost length always has the same place."""
    word, *operands = step
    if word == "AN":
        word = f"AN{operands[2]}"
    elif word == "PR":
        word, _, number = operands[2].partition("$")
        operands[2] = int(number) if number.isdecimal() and len(number) < 19 else 0
    elif word == "SP":
        operands[3:] = operands[3][::-1]
    spare = len(_WORDS) + zlib.crc32(word.encode()) % (_VOCABULARY - len(_WORDS))
    return [_COLUMNS.get(word, spare), *_numbers(operands), *[0] * _NUMBERS][: _NUMBERS + 1]


class Sentences:
    """Many programs' steps, one after another."""

    def __init__(self, programs: Sequence[Steps]) -> None:
        words, known = array("f"), dict[str, list[float]]()
        for steps in programs:
            for step in steps[:_MOST_STEPS]:
                text = repr(step)
                words.extend(known.get(text) or known.setdefault(text, _row(step)))
        # A last row stands in for the steps that a short program lacks.
        self._rows = np.append(words, np.zeros(_NUMBERS + 1, np.float32)).reshape(-1, _NUMBERS + 1)
        self._lengths = np.array([min(len(steps), _MOST_STEPS) for steps in programs])
        self._starts = self._lengths.cumsum() - self._lengths

    def padded(self, programs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[program, step, column], and which steps are there."""
        places = np.arange(self._lengths[programs].max(initial=1))
        is_there = places < self._lengths[programs, None]
        rows = self._rows[np.where(is_there, self._starts[programs, None] + places, -1)]
        values = np.empty((*is_there.shape, WIDTH), np.float32)
        values[..., :_VOCABULARY] = rows[..., :1] == np.arange(_VOCABULARY)
        values[..., _VOCABULARY:-1] = np.log2(1 + np.abs(rows[..., 1:]).clip(max=1e9)) / 3
        values[..., -1] = places / 16
        return values, is_there


def scores_of(values: np.ndarray, is_there: np.ndarray, weights: Arrays) -> np.ndarray:
    """The twin of `tlp_training.Network`, which trains. A test compares them."""

    def linear(name: str, values: np.ndarray) -> np.ndarray:
        flat = values.reshape(-1, values.shape[-1]) @ weights[f"{name}.weight"].T
        return (flat + weights[f"{name}.bias"]).reshape(*is_there.shape, -1)

    for name in ("encode0", "encode1"):
        values = np.maximum(linear(name, values), 0)
    parts = linear("project", values).reshape(*is_there.shape, 3, HEADS, -1)
    query, key, value = parts.transpose(2, 0, 3, 1, 4)
    scores = query @ key.swapaxes(-1, -2) / np.float32(np.sqrt(key.shape[-1]))
    scores += np.where(is_there, np.float32(0), np.float32(-1e4))[:, None, None]
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (powers @ value / powers.sum(-1, keepdims=True)).swapaxes(1, 2)
    values = values + linear("mix", mixed.reshape(values.shape))
    for name in ("residual0", "residual1"):
        values += np.maximum(linear(name, values), 0)
    return (linear("head", values)[..., 0] * is_there).sum(1)
