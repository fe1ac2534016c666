import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from teletensor_protocol.blocks import blocks, tile_shape, tiles

SHAPES = st.lists(st.integers(0, 6), max_size=4).map(tuple)


@given(SHAPES, st.integers(0, 200))
def test_blocks_are_runs_in_order(shape, limit):
    places = np.arange(math.prod(shape)).reshape(shape)
    runs = [np.ravel(places[block]).tolist() for block in blocks(shape, limit)]
    assert [place for run in runs for place in run] == list(range(places.size))
    assert all(0 < len(run) <= max(limit, 1) for run in runs)


@given(SHAPES, st.integers(0, 200), st.data())
def test_tiles_cover_once_and_cut_no_unit(shape, limit, data):
    unit = [data.draw(st.integers(1, 7)) for _ in shape]
    tile = tile_shape(shape, limit, unit)
    assert math.prod(tile) <= max(limit, math.prod(unit))
    visits = np.zeros(shape, int)
    for block in tiles(shape, tile):
        visits[block] += 1
        assert all(at.start % step == 0 for at, step in zip(block, unit, strict=True))
    assert (visits == 1).all()
