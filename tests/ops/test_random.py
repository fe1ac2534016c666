"""Random rows have no reference values, so their samples are judged as distributions."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest
from scipy import stats

import teletensor as tt
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import FLOATING, INEXACT, INTEGER, REAL
from tests.ops.harness import others
from tests.support.arrays import LAYOUTS, assert_same, place, wide

pytestmark = pytest.mark.usefixtures("cluster")

SHAPE = (200, 100)


class Law(NamedTuple):
    """An in-place method's arguments, and the distribution that they should give."""

    row: str
    method: str
    args: tuple
    distribution: Any
    dtypes: tuple
    bad: list  # Arguments that are a ValueError.

    def __str__(self):
        return self.method

    def fill(self, x, seed=1):
        return getattr(x, self.method)(*self.args, generator=tt.Generator().manual_seed(seed))


LAWS = [
    Law("uniform", "uniform_", (-1, 3), stats.uniform(-1, 4), INEXACT, [(1, 0), (-3e38, 3e38)]),
    Law("normal", "normal_", (1, 2), stats.norm(1, 2), INEXACT, [(0, -1), (0, np.nan)]),
    Law("log_normal", "log_normal_", (), stats.lognorm(2, scale=np.e), FLOATING, [(0, 0)]),
    Law("cauchy", "cauchy_", (1, 2), stats.cauchy(1, 2), FLOATING, [(0, 0)]),
    Law("exponential", "exponential_", (4,), stats.expon(scale=0.25), FLOATING, [(0,)]),
    Law("geometric", "geometric_", (0.3,), stats.geom(0.3), INTEGER + FLOATING, [(0,), (1.5,)]),
    Law("randint", "random_", (2,), stats.randint(0, 2), REAL, [(0,), (5, 5), (2**24 + 2,)]),
    Law("bernoulli", "bernoulli_", (0.3,), stats.bernoulli(0.3), REAL, [(-0.1,), (np.nan,)]),
]

FUNCTIONS: dict[str, Callable] = {
    "rand": lambda: tt.rand(50),
    "randn": lambda: tt.randn(50),
    "randint": lambda: tt.randint(100, (50,)),
    "randperm": lambda: tt.randperm(50),
    "normal": lambda: tt.normal(tt.zeros(50)),
    "bernoulli": lambda: tt.full((50,), 0.5).bernoulli(),
    "multinomial": lambda: tt.ones(50).multinomial(20),
}

ROWS = {law.row for law in LAWS} | {"randperm", "multinomial"}


def assert_follows(values, distribution):
    """For 20,000 true draws, so large a gap between the two CDFs has a chance of 1e-7."""
    values = np.sort(np.ravel(values).astype(np.float64))
    levels = distribution.ppf(np.linspace(0.01, 0.99, 99))
    shares = np.searchsorted(values, levels, side="right") / len(values)
    assert len(values) >= 20_000 and not np.isnan(values).any()
    assert np.abs(shares - distribution.cdf(levels)).max() < 0.02
    low, high = distribution.support()
    assert low <= values[0] and values[-1] <= high


def assert_shares(outcomes, expected):
    shares = np.bincount(np.ravel(outcomes), minlength=len(expected)) / np.size(outcomes)
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[np.equal(expected, 0)].any()


@pytest.mark.parametrize("law", LAWS, ids=str)
def test_draws_follow_the_distribution_in_every_dtype(law):
    for dtype in law.dtypes:
        x = tt.empty(SHAPE, dtype=dtype)
        assert law.fill(x) is x
        values = wide(x.numpy())
        if dtype in dtypes.COMPLEX:
            values = values.view(np.float64)
            if law.row == "normal":
                values = (values - 1) * np.sqrt(2) + 1
        assert_follows(values, law.distribution)


@pytest.mark.parametrize("law", LAWS, ids=str)
def test_a_seed_gives_the_same_through_any_view(law):
    wanted = law.fill(tt.empty(4, 6)).numpy()
    for layout in LAYOUTS:
        assert_same(law.fill(place(np.zeros((4, 6), np.float32), layout)), wanted)
    assert not np.array_equal(law.fill(tt.empty(4, 6), seed=2).numpy(), wanted)
    assert [law.fill(tt.empty(shape)).numpy().shape for shape in [(), (0, 3)]] == [(), (0, 3)]
    base = tt.full((3, 4), -99.0)
    law.fill(base[:, 1])
    assert (base == -99).sum(0).tolist() == [3, 0, 3, 3]


@pytest.mark.parametrize("law", LAWS, ids=str)
def test_bad_arguments_raise_at_the_call(law):
    for args in law.bad:
        with pytest.raises(ValueError, match=rf"^{law.method}: .*\(3,\)"):
            getattr(tt.empty(3), law.method)(*args)
    for dtype in others(law.dtypes):
        with pytest.raises(TypeError, match=f"^{law.method}: .*{dtype}"):
            law.fill(tt.empty(3, dtype=dtype))
    with pytest.raises(ValueError, match="overlap"):
        law.fill(tt.empty(1).expand(3))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_seed_repeats_and_calls_differ(name):
    draw = FUNCTIONS[name]
    tt.manual_seed(7)
    first, second = draw().numpy(), draw().numpy()
    tt.manual_seed(7)
    assert_same(draw(), first)
    assert not np.array_equal(first, second)


def test_workers_do_not_share_a_stream(backend):
    with tt.local(2, backend=backend) as pair:
        tt.manual_seed(3)
        first, second = (tt.rand(1000, dtype=tt.float64, device=d).numpy() for d in pair.devices)
    assert not np.intersect1d(first, second).size


def test_a_generator_goes_on_from_a_saved_state():
    generator = tt.Generator()
    assert generator.seed() == generator.initial_seed() != tt.Generator().initial_seed()
    tt.rand(1, generator=generator)
    saved = pickle.dumps(generator.get_state())
    tt.rand(1)
    resumed = tt.Generator().set_state(pickle.loads(saved))
    assert tt.equal(tt.rand(9, generator=generator), tt.rand(9, generator=resumed))
    assert tt.manual_seed(-1).initial_seed() == tt.initial_seed() == 2**64 - 1
    assert tt.seed() == tt.initial_seed()
    with pytest.raises(TypeError, match=r"rand: generator must be a tt\.Generator"):
        tt.rand(1, generator=np.random.default_rng())


def test_functions_and_their_like_forms():
    tt.manual_seed(0)
    model = tt.empty(SHAPE, dtype=tt.float64)
    for draws, dtype, distribution in [
        (tt.rand(*SHAPE), tt.float32, stats.uniform()),
        (tt.rand_like(model), tt.float64, stats.uniform()),
        (tt.randn(SHAPE), tt.float32, stats.norm()),
        (tt.randn_like(model, dtype=tt.float16), tt.float16, stats.norm()),
        (tt.randint(7, SHAPE), tt.int64, stats.randint(0, 7)),
        (tt.randint(7, size=SHAPE), tt.int64, stats.randint(0, 7)),
        (tt.randint(high=7, size=SHAPE), tt.int64, stats.randint(0, 7)),
        (tt.randint(-3, 4, SHAPE, dtype=tt.int8), tt.int8, stats.randint(-3, 4)),
        (tt.randint_like(model, -3, 4), tt.float64, stats.randint(-3, 4)),
        (tt.randint_like(model, 7), tt.float64, stats.randint(0, 7)),
        (tt.normal(2, 3, SHAPE), tt.float32, stats.norm(2, 3)),
        (tt.normal(tt.full((200, 1), 2.0), model[0] + 3), tt.float64, stats.norm(2, 3)),
        (tt.bernoulli(model + 0.8), tt.float64, stats.bernoulli(0.8)),
        (tt.bernoulli(model, 0.1), tt.float64, stats.bernoulli(0.1)),
    ]:
        assert (draws.shape, draws.dtype) == (SHAPE, dtype)
        assert_follows(draws.numpy(), distribution)


@pytest.mark.parametrize("dtype", dtypes.HALF, ids=str)
def test_rounding_never_reaches_the_upper_bound(dtype):
    assert wide(tt.rand(100_000, dtype=dtype).numpy()).max() < 1
    assert wide(tt.empty(100_000, dtype=dtype).uniform_(100, 101).numpy()).max() < 101


def test_blocks_of_a_long_draw_do_not_repeat():
    draws = tt.rand(2**22 + 100)
    assert not (draws[:100] == draws[-100:]).all()


@pytest.mark.parametrize(
    ("dtype", "bounds", "low", "high"),
    [
        (tt.int8, (), 0, 2**7),
        (tt.int64, (), 0, 2**63),
        (tt.int64, (-(2**63), None), -(2**63), 2**63),
        (tt.int64, (-(2**40), 2**41), -(2**40), 2**41),
        (tt.uint32, (), 0, 2**32),
        (tt.uint64, (), 0, 2**64),
        (tt.uint64, (2**63, 2**63 + 2**62), 2**63, 2**63 + 2**62),
        (tt.float32, (), 0, 2**24 + 1),
    ],
)
def test_integers_fill_their_whole_range_down_to_the_last_bit(dtype, bounds, low, high):
    generator = tt.Generator().manual_seed(0)
    values = tt.empty(20_000, dtype=dtype).random_(*bounds, generator=generator).tolist()
    assert_shares([(int(x) - low) * 4 // (high - low) for x in values], [0.25] * 4)
    assert_shares([int(x) % 4 for x in values], [0.25] * 4)


def test_a_geometric_count_stops_at_the_dtypes_greatest():
    assert set(tt.empty(50, dtype=tt.int8).geometric_(1e-30).tolist()) == {127}
    assert min(tt.empty(50, dtype=tt.int64).geometric_(1e-30).tolist()) > 2**62
    assert set(tt.empty(50).geometric_(1).tolist()) == {1}


def test_randperm():
    generator = tt.Generator().manual_seed(0)
    for dtype in INTEGER + FLOATING:
        order = tt.randperm(100, dtype=dtype, generator=generator).numpy()
        assert_same(np.sort(wide(order)).astype(order.dtype), np.arange(100).astype(dtype))
    long = tt.randperm(20_000, generator=generator).numpy()
    assert_same(np.sort(long), np.arange(20_000))
    assert_shares(long * 2 // 20_000 * 2 + np.arange(20_000) * 2 // 20_000, [0.25] * 4)
    assert_same(tt.randperm(0), np.int64([]))


def test_bernoulli_broadcasts_its_probabilities():
    for dtype in FLOATING:
        p = tt.tensor([[0], [0.25], [1]], dtype=dtype)
        generator = tt.Generator().manual_seed(0)
        draws = tt.empty(3, 20_000, dtype=tt.bool).bernoulli_(p, generator=generator).numpy()
        for row, share in zip(draws, [0, 0.25, 1], strict=True):
            assert_shares(row, [1 - share, share])


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_multinomial_with_replacement(dtype):
    weights = np.array([[0, 1, 3, 0, 4, 0], [8, 0, 0, 0, 0, 8]], dtype)
    tt.manual_seed(0)
    for layout in LAYOUTS:
        draws = tt.multinomial(place(weights, layout), 20_000, replacement=True).numpy()
        for row, expected in zip(draws, wide(weights), strict=True):
            assert_shares(row, expected / expected.sum())
    assert_same(tt.ones(1, dtype=dtype).multinomial(2, True), np.int64([0, 0]))
    assert_same(tt.ones(0, 3, dtype=dtype).multinomial(2), np.empty((0, 2), np.int64))


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_multinomial_without_replacement_draws_one_after_another(dtype):
    p = np.array([0.5, 0, 0.125, 0.375])
    tt.manual_seed(0)
    draws = tt.tensor(p, dtype).expand(20_000, 4).multinomial(2).numpy()
    pairs = itertools.product(range(4), repeat=2)
    assert_shares(draws @ [4, 1], [p[a] * p[b] / (1 - p[a]) * (a != b) for a, b in pairs])


def test_multinomial_that_takes_all_takes_them_in_any_order():
    tt.manual_seed(0)
    order = tt.ones(1 << 21).multinomial(1 << 21).numpy()
    assert_same(np.sort(order), np.arange(1 << 21))
    assert abs((np.diff(order) > 0).mean() - 0.5) < 0.002


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("unit", [1e-45, 1e38])
def test_weights_at_the_ends_of_the_range(unit, replacement):
    tt.manual_seed(0)
    weights = tt.tensor(np.float32([0, 1, 0, 3]) * np.float32(unit)).expand(20_000, 4)
    assert_shares(weights.multinomial(1, replacement).numpy(), [0, 0.25, 0, 0.75])


def test_float32_draws_reach_far_into_their_tails():
    tt.manual_seed(0)
    x = tt.empty(1 << 22)
    for draws, law in [(x.clone().exponential_(), stats.expon()), (x.cauchy_(), stats.cauchy())]:
        for beyond in (draws < law.ppf(1e-4), draws > law.isf(1e-4)):
            assert 320 < beyond.sum().item() < 520


def test_weights_whose_sum_overflows():
    tt.manual_seed(0)
    weights = tt.full((4,), 1e308, dtype=tt.float64)
    assert_shares(weights.multinomial(20_000, True).numpy(), [0.25] * 4)


@pytest.mark.parametrize(
    ("error", "attempt"),
    [
        (TypeError, lambda: tt.rand(3, dtype=tt.int32)),
        (TypeError, lambda: tt.randint(5)),
        (TypeError, lambda: tt.randint(0, 5)),
        (TypeError, lambda: tt.randint(0.5, (2,))),
        (ValueError, lambda: tt.randint(0, 257, (2,), dtype=tt.uint8)),
        (ValueError, lambda: tt.randperm(-1)),
        (ValueError, lambda: tt.randperm(300, dtype=tt.bfloat16)),
        (TypeError, lambda: tt.randperm(2, dtype=tt.bool)),
        (TypeError, lambda: tt.normal(0, 1)),
        (ValueError, lambda: tt.normal(tt.ones(2), -1)),
        (TypeError, lambda: tt.bernoulli(tt.arange(2))),
        (ValueError, lambda: tt.ones(2).bernoulli_(tt.ones(3, 2))),
        (TypeError, lambda: tt.multinomial(tt.arange(3), 1)),
        (ValueError, lambda: tt.multinomial(tt.ones(3), 4)),
        (ValueError, lambda: tt.multinomial(tt.ones(3), 0)),
        (ValueError, lambda: tt.multinomial(tt.ones(0), 1, True)),
        (ValueError, lambda: tt.multinomial(tt.ones(2, 2, 2), 1)),
    ],
)
def test_bad_calls(error, attempt):
    with pytest.raises(error, match=r"^(rand|normal|bernoulli|multinomial)\w*: "):
        attempt()


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], [0, 0, 1]])
def test_bad_weights_are_an_error_at_the_read(weights):
    draws = tt.tensor([[1, 1, 1], weights], tt.float32).multinomial(2)
    with pytest.raises(tt.RemoteError, match="weights") as caught:
        draws.numpy()
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("bad", [-0.5, 1.5, np.nan])
def test_a_bad_probability_leaves_the_target_as_it_was(bad):
    x = tt.full((2,), 7).bernoulli_(tt.tensor([0.5, bad]))
    with pytest.raises(ValueError, match="probability"):
        x.numpy()
    assert x.tolist() == [7, 7]
