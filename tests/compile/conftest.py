import functools

import pytest

import teletensor as tt


@pytest.fixture(scope="module")
def three(backend):
    with tt.local(3, backend=backend) as cluster:
        yield cluster


@pytest.fixture
def counted():
    """Compiles a function, and gives it `traces`: a list that grows each time its Python runs."""

    def compile_counting(function):
        traces = []

        @functools.wraps(function)
        def noting(*args, **kwargs):
            traces.append(None)
            return function(*args, **kwargs)

        compiled = tt.compile(noting)
        compiled.traces = traces
        return compiled

    return compile_counting
