import contextlib
import gc


@contextlib.contextmanager
def leaving_nothing(cluster):
    """What runs inside must leave no tensor and no unraised failure on the cluster."""

    def allocated(expected):
        found = sum(device.memory().allocated for device in cluster.devices)
        if found > expected and gc.collect():  # Collecting is slow, and seldom needed.
            return allocated(expected)
        return found

    before = allocated(0)  # A test that failed keeps its tensors, but need not fail the next.
    yield
    cluster.synchronize()
    assert allocated(before) <= before, "a tensor has leaked"
