"""What a compiled function is traced again for, and what it is not."""

import collections
import dataclasses
import functools
import gc
import math
import pickle
import types
import warnings

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import run_program

SCALE = 2


def test_shapes_strides_dtypes_and_overlap_trace_again_but_offsets_do_not(cluster, counted):
    add, x = counted(lambda a, b: a + b), tt.arange(30.0).reshape(10, 3)
    for row in range(9):
        assert add(x[row], x[9]).tolist() == [3 * row + 27 + 2 * n for n in range(3)]
    assert len(add.traces) == 1
    others = [(x[0], x[0]), (x[0, :2], x[1, :2]), (x[:3, 0], x[9]), (x[0].int(), x[1])]
    for count, (a, b) in enumerate(others, 2):
        assert add(a, b).tolist() == add(a, b).tolist() == (a + b).tolist()
        assert len(add.traces) == count


def test_nested_arguments_and_results(cluster, counted):
    Pair = collections.namedtuple("Pair", "low high")

    def spread(data, *, pair, label):
        total = data["x"][0] + data["x"][1] * data["y"]
        return {"total": total, "rest": [Pair(total.min(), pair.high), None], "label": label}

    spread = counted(spread)
    for n in (1.0, 2.0):
        x, high = tt.full((2,), n), tt.ones(1)
        got = spread({"x": [x, x], "y": n}, pair=Pair(0, high), label="a")
        assert (got["total"].tolist(), got["label"]) == ([n + n * n] * 2, "a")
        assert got["rest"][0].high is high
        assert (got["rest"][0].low.item(), got["rest"][1]) == (n + n * n, None)
    assert len(spread.traces) == 1


def test_a_named_result_keeps_its_fields(cluster):
    best = tt.compile(lambda x: x.topk(1))
    for _ in range(2):
        assert best(tt.tensor([1.0, 3.0])).indices.tolist() == [1]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, lr: x - lr * x,
        lambda x, lr: (1 - lr) ** 2 / x + abs(-lr),
        lambda x, lr: x.clone().add_(x, alpha=-lr).addcmul_(x, x, value=lr),
        lambda x, lr: x.clamp(-lr, lr).lerp(x, lr) ** lr,
        lambda x, lr: tt.where(x > lr, lr, x).masked_fill(x > 2, lr),
        lambda x, lr: tt.full((3,), lr) + tt.full_like(x, lr) + x.clone().fill_(lr),
        lambda x, lr: x * lr if isinstance(lr, float) and lr > 0 else x,
        lambda x, lr: x.clone().uniform_(lr, lr) + x.clone().normal_(lr, 0.0),
        lambda x, lr: x.maximum(tt.tensor(lr)) + x.new_tensor(lr),
        lambda x, lr: x * np.exp(-lr) + np.sqrt(2) * lr,
    ],
)
@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_float_changes_with_no_new_trace(cluster, counted, use, kind):
    compiled, x = counted(use), tt.tensor([0.5, 1.5, 2.5])
    for lr in map(kind, (0.1, 0.7, 2.0)):
        np.testing.assert_allclose(compiled(x, lr), use(x, lr).numpy(), rtol=1e-5, strict=True)
    assert len(compiled.traces) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, p: x + 1 if p > 1 else x * p,
        lambda x, p: x * math.exp(p) + np.sqrt(abs(p)),
        lambda x, p: x[: int(p) + 1] * round(p, 1),
        lambda x, p: x * float(f"{p:.1f}") * {0.5: 1}.get(p, 2),
        lambda x, p: x * max(p, 1.0) * p.is_integer() + divmod(p, 2)[1],
        lambda x, p: x * tt.tensor([p, 1.0, p]) * np.float32(2) * (np.float32(3) * p),
        lambda x, p: x.norm(p + 1) + x.var(correction=p),
        lambda x, p: x * math.copysign(1, p) if not p else (x * (p - 1) ** 0.5).abs(),
        lambda x, p: x + tt.tensor(np.ones(3, np.float32) * p) + tt.tensor(p, dtype=tt.int8),
        lambda x, p: x + tt.tensor(np.where([True, False, True], p, np.ones(3, np.float32))),
        lambda x, p: tt.tensor(np.multiply(x, p)) + np.clip(x, 0, p),
    ],
)
def test_python_may_do_anything_with_a_float(cluster, use):
    compiled, x = tt.compile(use), tt.tensor([0.5, 1.5, 2.5])
    for p in (0.5, 2.0, 0.0, -0.0, 2.25, 0.5):
        np.testing.assert_allclose(compiled(x, p), use(x, p).numpy(), rtol=1e-5, strict=True)


def test_a_float_comes_back_as_a_float(cluster):
    decay = tt.compile(lambda x, lr: (x * lr, lr / 2))
    assert [decay(tt.ones(1), lr)[1] for lr in (1.0, 3.0)] == [0.5, 1.5]
    assert type(decay(tt.ones(2), 1.0)[1]) is float
    invert = tt.compile(lambda x, lr: x * (1 / lr))
    invert(tt.ones(1), 2.0)
    with pytest.raises(ZeroDivisionError):
        invert(tt.ones(1), 0.0)


def test_one_as_an_int_a_float_and_a_bool(cluster):
    scale, x = tt.compile(lambda x, n: x * n), tt.tensor([True])
    for _ in range(2):
        assert [scale(x, n).dtype for n in (1, 1.0, True)] == [tt.int64, tt.float32, tt.bool]


def test_arrays_slices_and_dataclasses_count_by_value(cluster, counted):
    @dataclasses.dataclass
    class Settings:
        scale: int

    pick = counted(lambda x, array, part, settings: (x + array)[part] * settings.scale)
    x, array, settings = tt.zeros(3), np.arange(3.0), Settings(1)
    assert pick(x, array, slice(1, None), settings).tolist() == [1, 2]
    assert pick(x, array.copy(), slice(1, None), Settings(1)).tolist() == [1, 2]
    assert len(pick.traces) == 1
    array[1] = 5
    assert pick(x, array, slice(1, None), settings).tolist() == [5, 2]
    settings.scale = 2
    assert pick(x, array, slice(1, None), settings).tolist() == [10, 4]


def test_what_lies_deep_in_a_dataclass_counts_too(cluster, counted):
    @dataclasses.dataclass
    class Settings:
        scales: list
        shift: np.ndarray
        inner: object = None

    def settings():
        outer = Settings([1], np.zeros(1), Settings([{"by": 1}], None))
        outer.inner.inner = outer
        return outer

    apply = counted(lambda x, s: x * s.scales[0] * s.inner.scales[0]["by"] + s.shift)
    x, given = tt.ones(1), settings()
    assert apply(x, given).item() == apply(x, settings()).item() == len(apply.traces) == 1
    given.scales[0] = 2
    assert apply(x, given).item() == 2
    given.inner.scales[0]["by"] = 3
    assert apply(x, given).item() == 6
    given.shift += 1
    assert apply(x, given).item() == 7


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.resize_(50).fill_(1),
        lambda w: w.resize_(1),
        lambda w: w.set_(tt.zeros(3)),
        lambda w: tt.add(tt.ones(5), 1, out=w),
    ],
)
def test_an_attribute_that_gets_another_shape_or_storage_traces_again(cluster, counted, change):
    model, other = (types.SimpleNamespace(w=tt.ones(3)) for _ in "ab")
    total, unaffected = counted(lambda: model.w[:].sum()), counted(lambda: other.w.sum())
    assert total().item() == unaffected().item() == 3
    change(model.w)
    tt.neg(other.w, out=other.w)
    assert total().item() == total().item() == model.w.sum().item() != 3
    assert unaffected().item() == -3
    assert (len(total.traces), len(unaffected.traces)) == (2, 1)


def test_a_key_that_takes_the_place_of_another_traces_again(cluster):
    flags = {"quiet": None}
    shift = tt.compile(lambda x: x + ("loud" in flags))
    assert shift(tt.ones(1)).item() == 1
    flags["loud"] = flags.pop("quiet")
    assert shift(tt.ones(1)).item() == 2


def test_the_variables_of_functions_in_defaults_and_partials_are_checked(cluster, monkeypatch):
    def scale(x):
        return x * SCALE

    functions = lambda x, f=scale: f(x), functools.partial(lambda x, f: f(x), f=scale)
    compiled = [*map(tt.compile, functions)]
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "SCALE", factor)
        assert [each(tt.ones(1)).item() for each in compiled] == [factor, factor]


def test_a_keyword_may_be_called_self(cluster):
    assert tt.compile(lambda self: -self)(self=tt.ones(1)).item() == -1


def test_a_change_inside_an_argument_that_has_no_hash_traces_again(cluster):
    total = tt.compile(lambda recent, options: sum(recent) * options.scale)
    recent, options = collections.deque([tt.ones(1)]), types.SimpleNamespace(scale=1)
    assert total(recent, options).item() == 1
    recent.append(tt.ones(1))
    assert total(recent, options).item() == 2
    options.scale = 3
    assert total(recent, options).item() == 6


@pytest.mark.slow
def test_a_scripts_globals_are_checked():
    source = """
        import teletensor as tt
        scale = tt.compile(lambda x: x * FACTOR)
        for FACTOR in (2, 3):
            print(scale(tt.tensor(1)).item())
    """
    assert run_program(source) == "2\n3\n"


def test_arguments_that_overlap_in_ever_new_ways(cluster):
    def mix(a, b):
        a += b * 2

    compiled, ours, plain = tt.compile(mix), tt.arange(40), np.arange(40)
    for shift in [*range(1, 12)] * 2:
        compiled(ours[shift : shift + 20], ours[:20])
        mix(plain[shift : shift + 20], plain[:20])
    assert ours.tolist() == plain.tolist()


def test_closure_variables_and_globals_are_checked(cluster, counted, monkeypatch):
    shift, weight = 1.0, tt.ones(1)

    def helper(x):
        return x * SCALE

    compiled, x = counted(lambda x: helper(x) * weight + shift), tt.ones(1)
    assert compiled(x).item() == compiled(x).item() == 3
    shift = 2.0
    assert compiled(x).item() == 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert compiled(x).item() == 5
    weight = tt.zeros(1)
    assert compiled(x).item() == 2
    weight.resize_(2)
    assert compiled(x).tolist() == compiled(x).tolist() == [2, 2]
    assert len(compiled.traces) == 5


def test_the_items_of_outer_lists_and_dicts_are_checked(cluster, counted):
    settings, weights, log = {"scale": 1, "calls": 0}, [tt.ones(1)], []

    def total(x):
        settings["calls"] += 1
        log.append(x.shape)
        return sum(weights, x) * settings["scale"]

    compiled, x = counted(total), tt.ones(1)
    assert compiled(x).item() == total(x).item() == compiled(x).item() == 2
    assert len(compiled.traces) == 1
    settings["scale"] = 2
    assert compiled(x).item() == 4
    weights[0] = tt.zeros(1)
    assert compiled(x).item() == 2
    weights.append(x)
    assert compiled(x).item() == 4


def test_the_variables_of_a_function_that_is_passed_are_checked(cluster):
    shift = 1

    def add(x):
        return x + shift

    apply = tt.compile(lambda function, x: function(x))
    assert apply(add, tt.ones(1)).item() == 2
    shift = 2
    assert apply(add, tt.ones(1)).item() == 3


def test_a_counter_of_its_own_does_not_trace_again(cluster):
    count = 0

    @tt.compile
    def double(x):
        nonlocal count
        count += 1
        return x * 2

    assert [double(tt.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert count == 1


def test_a_method_is_traced_for_each_object_and_keeps_none_alive(device):
    class Layer:
        def __init__(self, value):
            self.weight = tt.full((1000,), value)

        @tt.compile
        def __call__(self, x):
            return (x * self.weight).sum()

    x, before = tt.ones(1), device.memory().allocated
    layers = [Layer(1.0), Layer(2.0)]
    assert [layer(x).item() for layer in layers * 2] == [1000, 2000] * 2
    assert "1 program" in layers[0].__call__.explain(x)
    del layers
    gc.collect()
    assert device.memory().allocated == before


def test_endless_signatures_warn_once_and_stay_right(cluster, counted):
    shift, x = counted(lambda x, n: x + n), tt.zeros(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [shift(x, n) for n in range(100)]
    assert tt.cat(results).tolist() == list(range(100))
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, __file__)]
    assert len(shift._cache._entries) == 64
    before = len(shift.traces)
    assert [shift(x, 99).item() for _ in range(5)] == [99] * 5
    assert len(shift.traces) == before + 1, "one that comes back is taken in"


def test_a_float_that_is_always_looked_at_warns_too(cluster):
    grow, x = tt.compile(lambda x, t: x * math.exp(t)), tt.ones(1)
    with pytest.warns(RuntimeWarning, match="traced again"):
        results = [grow(x, n / 8) for n in range(12)]
    np.testing.assert_allclose(tt.cat(results), np.exp(np.arange(12) / 8), rtol=1e-6)


@tt.compile
def decorated(x):
    return x + 1


def test_it_can_be_pickled_as_its_function_can(cluster):
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    compiled = tt.compile(math.prod)
    assert compiled([tt.ones(1), 2]).item() == 2
    assert pickle.loads(pickle.dumps(compiled))([tt.ones(1), 3]).item() == 3


def test_only_a_plain_function_can_be_compiled():
    def steps(x):
        yield x

    for wrong in (3, int, steps):
        with pytest.raises(TypeError, match="compile: "):
            tt.compile(wrong)
    assert tt.compile(math.exp).__wrapped__ is math.exp
