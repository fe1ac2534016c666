"""A failed op spoils only what depends on it."""

import pytest

import teletensor as tt


def failed_selection():
    return tt.ones(3).index_select(0, tt.tensor([0, 1, 7]))


def test_a_read_raises_with_the_op_the_worker_the_line_and_the_cause(device):
    healthy, bad = tt.ones(3), failed_selection()
    dependent = (bad + healthy).sum()
    for _ in range(2):
        with pytest.raises(tt.RemoteError) as caught:
            dependent.item()
        assert isinstance(caught.value, IndexError)
        for part in ("index_select", device.address, __file__, "[0, 1, 7]", "index 7", "size 3"):
            assert part in str(caught.value)
    assert (healthy * 2).tolist() == [2, 2, 2]


def test_every_kind_of_wait_raises_it(cluster):
    bad = failed_selection()
    for wait in (bad.numpy, bad[:0].numpy, bad.nonzero, lambda: bad.resize_(9), lambda: str(bad)):
        with pytest.raises(tt.RemoteError, match="index_select"):
            wait()


def test_synchronize_raises_each_error_once_even_if_its_tensor_is_gone(cluster):
    failed_selection().sum()
    tt.zeros(2**50)
    with pytest.raises(IndexError):
        cluster.synchronize()
    with pytest.raises(MemoryError, match=f"zeros failed .*wanted {2**52} bytes") as caught:
        cluster.synchronize()
    assert isinstance(caught.value, tt.OutOfMemoryError)
    cluster.synchronize()


@pytest.mark.parametrize("raised_by", ["read", "synchronize"])
def test_an_untouched_target_keeps_its_bytes_and_is_usable_once_raised(cluster, raised_by):
    x, bad = tt.ones(3), failed_selection()
    x += 1
    x += bad
    x += 100
    derived = x * 2
    with pytest.raises(tt.RemoteError):
        x.numpy() if raised_by == "read" else cluster.synchronize()
    assert x.add_(1).tolist() == [3, 3, 3]
    for never_written in (derived, bad):
        with pytest.raises(tt.RemoteError):
            never_written.numpy()


def test_an_error_that_was_raised_before_still_stops_a_later_update(cluster):
    x, bad = tt.ones(3), failed_selection()
    with pytest.raises(tt.RemoteError):
        cluster.synchronize()
    x += bad
    with pytest.raises(tt.RemoteError):
        x.numpy()
    assert x.tolist() == [1, 1, 1]
