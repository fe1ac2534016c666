import pytest

import teletensor as tt


@pytest.fixture(autouse=True)
def seeded_device():
    """A GPU's convolutions are kept from TF32, so that they can be held against the CPU's."""
    import torch

    import teletensor.torch  # noqa: F401

    torch.manual_seed(0)
    torch.backends.cudnn.conv.fp32_precision = "ieee"


@pytest.fixture
def new_cluster(backend, cluster):
    """For counting bytes: the ids of tensors take more of them as a session grows old."""
    with tt.local(1, backend=backend) as new:
        yield new


@pytest.fixture(scope="module")
def two_workers(backend):
    with tt.local(2, backend=backend) as cluster:
        yield cluster
