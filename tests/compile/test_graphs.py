"""Programs of many short launches, called often enough for a GPU to replay them as graphs."""

import re

import numpy as np
import pytest

import teletensor as tt


def layers(x, w, scale=0.5):
    for _ in range(8):
        x = (x @ w).tanh() * scale + x.cumsum(-1) * 0.01
    return x


def close(got, wanted):
    np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=1e-4)


def test_results_outlive_later_calls_while_inputs_and_numbers_move(cluster):
    compiled, weights = tt.compile(layers), [tt.randn(33, 33) / 6 for _ in range(2)]
    calls = [(tt.randn(5, 33), weights[0], 0.5)] * 3
    calls += [(tt.randn(5, 33), weights[0], 0.5) for _ in range(3)]
    calls += [(tt.randn(6, 33)[1:], weights[n % 2], 0.5) for n in range(4)]
    calls += [(tt.randn(5, 33), weights[1], n / 8) for n in range(4)]
    calls += [calls[0]] * 40
    results = [compiled(*call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        close(result, layers(*call))
    if cluster.devices[0].backend == "cupy":
        assert re.search(r"(\d+) launches .* with \1 of the launches", compiled.explain(*calls[0]))


def test_large_results_and_inputs_that_move(cluster):
    def widened(big, w):
        return big + layers(big[:4], w).sum(0)

    compiled, w = tt.compile(widened), tt.randn(64, 64) / 8
    inputs = [tt.randn(20_000, 64) for _ in range(4)]
    for big, result in zip(inputs, [compiled(big, w) for big in inputs], strict=True):
        close(result, widened(big, w))


def test_writes_reach_inputs_that_stay_and_inputs_that_move(cluster):
    def step(state, total, w):
        state.copy_(layers(state, w))
        total[1:] += state.sum(0)[1:]

    compiled, w = tt.compile(step), tt.randn(7, 7) / 3
    states, total = [tt.randn(3, 7) for _ in range(3)], tt.zeros(7)
    plain_states, plain_total = [state.clone() for state in states], tt.zeros(7)
    for n in [0, 0, 0, 1, 2, 1, 0]:
        compiled(states[n], total, w)
        step(plain_states[n], plain_total, w)
    for got, wanted in zip([*states, total], [*plain_states, plain_total], strict=True):
        close(got, wanted)


def test_a_bad_index_in_a_replay_names_its_line_and_spares_other_calls(cluster):
    @tt.compile
    def step(table, index, w, total):
        x = layers(table, w)
        picked = x.index_select(0, index)
        total += layers(picked, w)
        return picked

    table, w, total = tt.randn(9, 8), tt.randn(8, 8) / 3, tt.zeros(2, 8)
    good = [step(table, tt.tensor([1, 2]), w, total) for _ in range(4)]
    before = total.clone()
    bad = step(table, tt.tensor([1, 9]), w, total)
    with pytest.raises(IndexError, match=r"(?s)index_select failed.*picked = x\.index_select"):
        bad.numpy()
    close(total, before)
    close(step(table, tt.tensor([1, 2]), w, total), good[0])
    close(total * 0.8, before)


def test_a_spoiled_input_stalls_what_a_replay_would_write(cluster):
    @tt.compile
    def step(x, w, total):
        total += layers(x, w)

    x, w, total = tt.randn(2, 8), tt.randn(8, 8) / 3, tt.zeros(2, 8)
    for _ in range(4):
        step(x, w, total)
    before = total.numpy()
    step(x.index_select(0, tt.tensor([0, 5])), w, total)
    with pytest.raises(IndexError):
        total.numpy()
    np.testing.assert_array_equal(total.numpy(), before)


def test_programs_with_scratch_and_random_numbers_take_turns(cluster):
    def sample(x, w):
        best = layers(x, w).sort(-1)[0].topk(5)[0].softmax(-1)
        return best.cumsum(-1), tt.rand_like(best)

    first, second = tt.compile(sample), tt.compile(layers)
    w, noises = tt.randn(300, 300) / 17, set()
    for _ in range(5):
        x, y = tt.randn(4, 300), tt.randn(900, 300)
        (sums, noise), other = first(x, w), second(y, w)
        close(sums, sample(x, w)[0])
        close(other, layers(y, w))
        noises.add(noise[0, 0].item())
    assert len(noises) == 5
