"""Views that differ only in their offset share a plan, and still reach the right elements."""

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import codec
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from tests.support.arrays import assert_same


def slide(x, out):
    for at in range(1, 28):
        out[at] = x[at : at + 3].sum(0) + x[at - 1] * 2
        out[at] += out[at - 1]
        out[at] *= out[at, :1] > 0
        x[at : at + 2] += x[at - 1 : at + 1]  # They overlap.
        x[at] -= x[at, ::-1] // 3
    return x, out


@pytest.mark.parametrize(("dtype", "width"), [(tt.int8, 5), (tt.int16, 16), (tt.int64, 3)], ids=str)
def test_a_loop_over_slices(cluster, dtype, width):
    data = np.random.default_rng(0).integers(-9, 9, (30, width)).astype(dtype)
    got = slide(tt.tensor(data), tt.zeros(30, width, dtype=tt.int64))
    for tensor, array in zip(got, slide(data, np.zeros((30, width), np.int64)), strict=True):
        assert_same(tensor, array)
        assert [tensor[at, -1].item() for at in range(30)] == array[:, -1].tolist()
        assert_same(tensor[9:2:-2, 1:], array[9:2:-2, 1:])


def test_it_sends_one_signature(device, monkeypatch):
    x, session, signatures = tt.ones(50, 4), device._link.channel.session, set()
    append = session.append
    monkeypatch.setattr(
        session, "append", lambda call, *rest: signatures.update(call[:1]) or append(call, *rest)
    )
    rows = [x[at] * 2 for at in range(50)]
    monkeypatch.undo()
    assert len(signatures) == 1
    assert rows[-1].tolist() == [2] * 4


@pytest.mark.parametrize("shifts", [(32, 0), (-16, 0), (4, 0), (16,), (2**63, 0), ()], ids=str)
def test_a_bad_shift_fails_alone(device, shifts):
    x, result = tt.ones(8)._data, tt.ones(1)._data
    number, session = next(x.storage.session.ids), x.storage.session
    signature = codec.pack(m.Signature("neg", (Layout.contiguous(tt.float32, (4,)),), None, {}))
    device._link.submit(session, m.ShiftedCall(signature, (x.storage.id,), (number,), 0, shifts))
    with pytest.raises(tt.ProtocolError, match=r"shifts do not fit|view reaches|int64"):
        device._ask(session, m.Read(number, result.layout), m.Data)


@pytest.mark.parametrize("count", [60, 200])
def test_a_stack_of_many_rows_takes_each_time_the_rows_it_is_given(cluster, count):
    data = np.arange(210 * 12, dtype=np.float32).reshape(210, 12)
    x = tt.tensor(data)
    for first in (0, 0, 1, 7):
        rows = slice(first, first + count)
        assert_same(tt.stack(x[rows].unbind(), 1), data[rows].T)
