import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from tests.support.properties import seeded


@seeded
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=4))
def test_span_and_overlap_agree_with_listing_every_address(dims):
    shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
    layout = Layout(dtypes.int16, 100, shape, strides)
    addresses = [2 * (100 + int(np.dot(at, strides))) for at in np.ndindex(shape)]
    assert layout.span() == ((min(addresses), max(addresses) + 2) if addresses else (0, 0))
    assert layout.overlaps_itself() == (len(set(addresses)) < len(addresses))
