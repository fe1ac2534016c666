"""What cannot be a program runs plainly, and `explain` says why."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt


def branch(x):
    x.add_(1)
    return x * 2 if x.sum() > 0 else x - 1


def seeded(x):
    tt.manual_seed(0)
    return x + tt.rand(3)


def threaded(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda y: y * 2, x + 1).result() + 1


class Box:
    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return self.x.numpy()


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (branch, r"(?s)reads a tensor's values.*test_breaks\.py:\d+: return x \* 2 if x\.sum"),
        (lambda x: x[x > 0] * 2, "size of the result of .* depends on the data"),
        (lambda x: (x + 1).nonzero(), "nonzero depends on the data"),
        (lambda x: x * (x + 1).max().item(), "reads"),
        (lambda x: x + len(f"{x}"), "reads"),
        (lambda x: x.resize_(2) + 1, "shape or the storage of an argument"),
        (lambda x: x.as_strided((2,), (1,), 0) + 1, "where an argument lies"),
        (lambda x: x.as_strided((4,), (1,)) + 1, "outside an argument"),
        (lambda x: (x.to_sparse() * 2).to_dense(), "depends on the data"),
        (lambda x: Box(x + 1), "returns an object of type Box"),
        (seeded, "seeds a generator"),
    ],
)
def test_a_break_is_right_and_explained(cluster, function, why):
    compiled = tt.compile(function)
    untouched = tt.arange(8.0)
    with pytest.raises(AssertionError, match=why):
        raise AssertionError(compiled.explain(untouched[1:4]))
    assert untouched.tolist() == list(range(8))
    for compiled in (compiled, tt.compile(function)):  # noqa: B020
        for start in (0, 4, 1):
            ours, plain = (tt.arange(-4.0, 4) for _ in range(2))
            got, wanted = compiled(ours[start:][:3]), function(plain[start:][:3])
            assert np.array(got).tolist() == np.array(wanted).tolist()
            assert ours.tolist() == plain.tolist()


def test_another_thread_may_use_its_tensors(cluster):
    compiled = tt.compile(threaded)
    assert [compiled(tt.full((1,), n)).item() for n in (1.0, 2.0)] == [5, 7]
    assert "another thread" in compiled.explain(tt.ones(1))


def test_a_change_to_a_list_or_a_dict_that_was_passed_happens_on_every_call(cluster):
    @tt.compile
    def step(state, history):
        state["x"] = state["x"] + state["lr"]
        state["lr"] /= 2
        history.append(state["x"])

    state, history = {"x": tt.zeros(1), "lr": 1.0}, []
    for _ in range(3):
        step(state, history)
    assert ([x.item() for x in history], state["lr"]) == ([1, 1.5, 1.75], 0.125)
    assert type(state["lr"]) is float


def test_a_tensor_assigned_to_a_variable_is_assigned_on_every_call(cluster):
    total, state = tt.zeros(1), {"product": tt.ones(1)}

    @tt.compile
    def add(x):
        nonlocal total
        total = total + x

    @tt.compile
    def double():
        state["product"] = state["product"] * 2

    for _ in range(4):
        add(tt.ones(1))
        double()
    assert (total.item(), state["product"].item()) == (4, 16)
    assert "assigns a tensor to total" in add.explain(tt.ones(1))


def test_explain_lists_programs_and_kernels(device, counted):
    compiled, x = counted(lambda x: (x.exp() + 1).cumsum(0)), tt.ones(4)
    text = compiled.explain(x)
    assert f"Program 1, on {device.address}: 3 ops, 1 input, 1 result" in text
    assert ("2 launches" if device.backend == "cupy" else "3 launches") in text
    assert "cumsum" in text
    compiled(x)
    assert len(compiled.traces) == 1
