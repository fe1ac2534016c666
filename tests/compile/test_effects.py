"""Aliases, writes, random numbers and failures, which must come out as they do plainly."""

import numpy as np
import pytest

import teletensor as tt


def test_results_belong_to_the_caller(cluster):
    make = tt.compile(lambda x: (x * 2, tt.zeros(2), tt.tensor([1, 2])))
    for result in make(tt.ones(2)) + make(tt.ones(2)):
        result += 5
    first, second = make(tt.ones(2)), make(tt.zeros(2))
    assert [each.tolist() for each in first] == [[2, 2], [0, 0], [1, 2]]
    assert second[0].tolist() == [0, 0]


def test_views_still_alias(cluster):
    @tt.compile
    def views(x):
        y = x + 1
        return x, x[1:], y, y[:1]

    rows = tt.zeros(3, 2)
    for row in rows:
        same, tail, y, head = views(row)
        tail.fill_(7)
        head.fill_(9)
        assert same is row
        assert y.tolist() == [9, 1]
    assert rows.tolist() == [[0, 7]] * 3


def test_a_write_reads_the_old_values(cluster):
    @tt.compile
    def smooth(u):
        u[1:-1] = u[:-2] + u[2:]
        u[1:] += u[:-1]

    u, wanted = tt.arange(6), np.arange(6)
    for _ in range(3):
        smooth(u)
        smooth.__wrapped__(wanted)
    assert u.tolist() == wanted.tolist()


def test_captured_tensors_are_read_and_written_as_they_are_now(cluster):
    state = {"total": tt.zeros(2), "weight": tt.ones(2)}

    @tt.compile
    def accumulate(x):
        state["total"] += x * state["weight"]
        return x.clone()

    assert accumulate(state["total"]).tolist() == [0, 0]
    accumulate(tt.ones(2))
    state["weight"].fill_(3)
    accumulate(tt.ones(2))
    assert accumulate(state["total"]).tolist() == [16, 16]


def test_out_is_written_and_resized(cluster, counted):
    double, out = counted(lambda x, out: tt.mul(x, 2, out=out)), tt.zeros(2)
    for n in (1.0, 2.0):
        assert double(tt.full((2,), n), out) is out
    assert (out.tolist(), len(double.traces)) == ([4, 4], 1)
    for _ in range(2):
        double(tt.ones(3), out := tt.zeros(0))
        assert out.tolist() == [2, 2, 2]


def test_a_published_snapshot_keeps_its_own(cluster):
    increment, x = tt.compile(lambda x: x.add_(1)), tt.zeros(2)
    increment(x)
    cluster.publish("before", x)
    try:
        increment(x)
        snapshot = cluster.get("before")
        assert (snapshot.tolist(), x.tolist()) == ([1, 1], [2, 2])
        with pytest.raises(ValueError, match="read-only"):
            increment(snapshot)
    finally:
        cluster.unpublish("before")


def test_state_that_is_set_up_on_first_use_goes_on(cluster):
    class Mean:
        total = None

        @tt.compile
        def add(self, x):
            if self.total is None:
                self.total = tt.zeros_like(x)
            self.total += x

    mean = Mean()
    for _ in range(4):
        mean.add(tt.ones(1))
    assert mean.total.item() == 4


def test_a_tensor_that_is_left_behind_has_its_values(cluster):
    seen = []

    @tt.compile
    def log(x):
        seen.append(x + 1)
        x.add_(1)

    x = tt.ones(1)
    assert "no break" in log.explain(x)
    log(tt.ones(2))
    log(tt.ones(2))
    assert ([each.tolist() for each in seen], x.item()) == ([[2], [2, 2]], 1)


@pytest.mark.parametrize("count", [2, 40])
def test_random_numbers_are_new_on_each_call_and_repeat_with_the_seed(cluster, count):
    draw = tt.compile(lambda: tt.stack([tt.rand(4) for _ in range(count)]))
    runs = []
    for function in (draw, draw, draw.__wrapped__):
        tt.manual_seed(3)
        runs.append(np.stack([function().numpy() for _ in range(3)]))
    assert len(np.unique(runs[0].reshape(-1, 4), axis=0)) == 3 * count
    np.testing.assert_array_equal(runs[0], runs[1])
    np.testing.assert_array_equal(runs[0][0, :32], runs[2][0, :32])


def test_a_generator_may_be_passed(cluster):
    draw, ours = tt.compile(lambda g: tt.randn(3, generator=g)), tt.Generator().manual_seed(1)
    plain = tt.Generator().manual_seed(1)
    for _ in range(3):
        assert draw(ours).tolist() == tt.randn(3, generator=plain).tolist()


def test_a_bad_index_spoils_that_call_alone(cluster):
    @tt.compile
    def update(table, index, weight):
        rows = table[index]
        weight -= rows.sum()
        return rows + 1

    table, weight = tt.arange(4.0), tt.zeros(1)
    before = update(table, tt.tensor([1]), weight)
    bad = update(table, tt.tensor([4]), weight)
    with pytest.raises(IndexError, match=r"test_effects\.py:\d+: rows = table\[index\]"):
        bad.numpy()
    assert (before.item(), weight.item(), table.tolist()) == (2, -1, [0, 1, 2, 3])
    assert (update(table, tt.tensor([2]), weight).item(), weight.item()) == (3, -3)


def test_a_step_that_can_fail_is_kept_though_nothing_uses_it(cluster):
    @tt.compile
    def check(x, divisor):
        x // divisor
        return x + 1

    with pytest.raises(ValueError, match="division by zero"):
        check(tt.tensor([1]), tt.tensor([0])).numpy()


def test_what_came_before_an_exception_takes_effect(cluster):
    @tt.compile
    def wrong(x):
        x.add_(1)
        return x @ tt.ones(5)

    x = tt.zeros(2)
    for _ in range(2):
        with pytest.raises(ValueError, match="matmul: the inner sizes 2 and 5 differ"):
            wrong(x)
    assert x.tolist() == [2, 2]
