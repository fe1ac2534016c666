"""Arrays that the standard's namespace made with no device go where the data is."""

import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor._core import defaults


@pytest.fixture
def there(group, five, monkeypatch):
    """A worker that is not the default one."""
    monkeypatch.setattr(defaults, "_open", [five])
    return five.devices[1]


def test_they_follow_and_so_does_what_is_computed_from_them(there, five):
    x, made = tt.ones(3, device=there), xp.astype(xp.arange(6)[::2] + 1, xp.float32)
    assert made.device == five.devices[0]
    for result in (made * x, x * made, xp.where(x > 0, made, xp.asarray(0.0))):
        assert (result.device, result.tolist()) == (there, [1, 3, 5])


def test_one_that_is_written_to_stays_with_its_views(there):
    made = xp.zeros(4)
    made[1:] = tt.ones(3, device=there)
    assert (made + tt.ones(4, device=there)).tolist() == [1, 2, 2, 2]


def test_other_tensors_still_refuse_to_mix(there, five):
    x = tt.ones(3, device=there) + xp.ones(3)
    for other in (tt.ones(3), xp.ones(3, device=five.devices[0]), xp.ones(3).to(five.devices[2])):
        with pytest.raises(ValueError, match="different devices"):
            x + other


def test_large_ones_are_sharded_while_a_library_works_on_sharded_data(there, five):
    count = 1 << 19
    x = tt.zeros(count, device=five.sharded())
    assert xp.arange(count).device == five.devices[0]
    assert x.__array_namespace__() is xp
    assert (xp.arange(count).device, xp.ones(3).device) == (x.device, five.devices[0])
    del x
    assert xp.arange(count).device == five.devices[0]
