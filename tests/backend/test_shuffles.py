"""Lanes at fixed distances are loaded as whole vectors, from inside their tensor."""

import itertools

import pytest
from tvm import tirx

from tenset.backend.shuffles import pattern_of, shuffled
from tenset.program.index import Index, Variable

TILE, LANE = Variable("tile", 3), Variable("lane", 16)


def channel(filters, group, depth, tile, vector, c):
    """What one vector of a tile reads. The last tile is shifted back to the edge."""
    start = (Index.of(TILE) * tile).at_most(filters - tile)
    return (start + Index.of(LANE) + 16 * vector) // group * depth + c


@pytest.mark.parametrize(
    ("filters", "group", "depth", "tile"),
    [(40, 4, 4, 16), (105, 3, 3, 48), (120, 12, 5, 48), (38, 2, 1, 16), (44, 2, 9, 16)],
)
def test_each_lane_gets_its_element_and_no_load_leaves_the_tensor(filters, group, depth, tile):
    size, loads = filters // group * depth, []

    def load(first, count):
        loads.append((first, count))
        return tirx.Var("loaded", "float32" + f"x{count}" * (count > 1))

    for vector, c in itertools.product(range(tile // 16), range(depth)):
        index = channel(filters, group, depth, tile, vector, c)
        pattern = pattern_of(index, LANE)
        assert shuffled(pattern, size, load).ty.dtype.lanes == 16
        for at in range(TILE.extent):
            wanted = [index.evaluate({TILE: at, LANE: lane}) for lane in range(16)]
            assert [pattern.start.evaluate({TILE: at}) + x for x in pattern.offsets] == wanted
            assert all(0 <= first.evaluate({TILE: at}) <= size - count for first, count in loads)


def test_narrow_groups_take_one_load():
    widths = []
    pattern = pattern_of(channel(48, 4, 4, 16, 0, 3), LANE)
    shuffled(pattern, 48, lambda _, count: widths.append(count) or tirx.Var("x", "float32x16"))
    assert widths == [16]


def test_a_tile_that_starts_inside_a_group_has_no_pattern():
    assert pattern_of(channel(48, 12, 12, 16, 0, 0), LANE) is None
