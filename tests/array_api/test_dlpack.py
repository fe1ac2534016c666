import ctypes
import gc
import weakref

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor._base import dlpack
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same, place


class Foreign:
    """Another library's array, of which we know nothing but DLPack."""

    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


class Legacy(Foreign):
    def __init__(self, source):
        super().__init__(source)
        self.__dlpack__ = lambda stream=None: source.__dlpack__()


@pytest.mark.parametrize("wrapper", [Foreign, Legacy])
def test_every_dtype_makes_the_round_trip(wrapper, cluster):
    for dtype in dtypes.ALL:
        for shape in [(), (0, 2), (3, 4)]:
            array = Maker(dtype)(*shape)
            assert_same(xp.from_dlpack(wrapper(place(array, "flipped"))), array)


def test_numpy_gets_a_copy_of_its_own(cluster):
    x = tt.arange(3)
    array = np.from_dlpack(x)
    array += 1
    assert (array.tolist(), x.tolist()) == ([1, 2, 3], [0, 1, 2])
    assert np.from_dlpack(x, device="cpu", copy=True).tolist() == [0, 1, 2]


def test_the_capsule_says_that_it_is_a_copy_of_bfloat16(cluster):
    capsule = tt.ones(2, dtype=tt.bfloat16).__dlpack__(max_version=(1, 0))
    address = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
    struct = ctypes.string_at(address, 56)  # The offsets are those of dlpack.h.
    assert (struct[24], tuple(struct[52:])) == (0b10, (4, 16, 1, 0))


def test_an_upload_lets_go_of_its_source(cluster):
    array = np.arange(6.0)[::-2]
    alive = weakref.ref(array)
    assert_same(tt.tensor(Foreign(array)), [5.0, 3.0, 1.0])
    del array
    gc.collect()
    assert alive() is None


def test_what_cannot_be_done_is_refused(cluster):
    x = tt.ones(2)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(BufferError, match="only to the CPU"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream"):
        x.__dlpack__(stream=1)
    with pytest.raises(ValueError, match="without a copy"):
        xp.from_dlpack(np.ones(2), copy=False)
    with pytest.raises(AttributeError, match="list has no __dlpack__"):
        xp.from_dlpack([1.0])


def test_a_tensor_does_not_travel_to_become_a_tensor(cluster):
    x, before = tt.ones(2), cluster.stats().round_trips
    assert xp.from_dlpack(x, copy=False) is x
    assert xp.from_dlpack(x, copy=True) is not x
    assert cluster.stats().round_trips == before


def test_pytorch_in_both_directions(cluster):
    torch = pytest.importorskip("torch")
    for dtype in dtypes.ALL:
        array = Maker(dtype)(3, 4)
        theirs = torch.from_dlpack(tt.tensor(array))
        assert theirs.dtype == getattr(torch, dtype.name)
        assert theirs.tolist() == array.tolist()
        assert_same(tt.tensor(theirs.T), array.T)


@pytest.mark.gpu
def test_an_array_on_a_gpu_here_is_copied_by_its_library(cluster):
    import cupy

    assert_same(tt.tensor(cupy.asarray(np.arange(3.0))), np.arange(3.0))
