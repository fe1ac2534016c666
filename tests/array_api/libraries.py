"""Calls into scikit-learn and SciPy, to be made with NumPy's arrays and with ours.

SciPy decides whether to follow the standard when it is first imported, so this module is for a
process of its own.
"""

import functools
from typing import NamedTuple

import numpy as np
import sklearn
from scipy import fft, special, stats
from sklearn import metrics, preprocessing
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

import teletensor as tt
from teletensor._sharded import gathering

IMAGES, DIGITS = load_digits(return_X_y=True)


def pca(x, y, **options):
    model = PCA(10, **options)
    return model.fit_transform(x), model.components_, model.explained_variance_ratio_


def ridge(x, y):
    model = Ridge(solver="svd").fit(x, y)
    return model.predict(x), model.coef_


def lda(x, y):
    model = LinearDiscriminantAnalysis().fit(x, y)
    return model.predict(x), model.predict_proba(x), model.coef_


def standard_scaler(x, y):
    model = preprocessing.StandardScaler()
    return model.fit_transform(x), model.mean_, model.scale_


def ranks(x, y):
    """SciPy gives ranks in the default float, which differs. Adding to `x` evens that out."""
    return stats.rankdata(x[:, 20:24], axis=0) + x[:, :4], stats.rankdata(y, "ordinal") + x[:, 0]


CALLS = {
    "PCA by covariance": functools.partial(pca, svd_solver="covariance_eigh"),
    "PCA by SVD": functools.partial(pca, svd_solver="full"),
    "PCA by sampling": functools.partial(
        pca, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0
    ),
    "Ridge": ridge,
    "LinearDiscriminantAnalysis": lda,
    "StandardScaler": standard_scaler,
    "cosine_similarity": lambda x, y: [cosine_similarity(x, x[:100])],
    "zscore": lambda x, y: [stats.zscore(x)],
    "MinMaxScaler": lambda x, y: [preprocessing.MinMaxScaler().fit_transform(x)],
    "describe": lambda x, y: stats.describe(x[:, 20:24])[2:],
    "rankdata": ranks,
    "ttest_ind": lambda x, y: stats.ttest_ind(x[:, 20], x[:, 21])[:1],
    "pearsonr": lambda x, y: stats.pearsonr(x[:, 20], x[:, 21])[:1],
    "skew": lambda x, y: [stats.skew(x)],
    "logsumexp": lambda x, y: [special.logsumexp(x), special.logsumexp(x, axis=0)],
    "LabelEncoder": lambda x, y: [preprocessing.LabelEncoder().fit_transform(y)],
    "roc_curve": lambda x, y: metrics.roc_curve(y // 5, x[:, 20]),
    "rfft": lambda x, y: [fft.rfft(x)],
}


class Outcome(NamedTuple):
    results: list
    expected: list
    stayed: bool  # Whether every result was a tensor on the data's device.
    received: float  # What reached this process during the call, as a share of the data's size.


@functools.cache
def cluster_of(backend):
    return tt.local(2, backend=backend)


def refuse_to_gather(inputs, results, devices):
    assert sum(x.nbytes for x in inputs if x.sharded_dim is not None) <= IMAGES.nbytes // 8
    return devices[0]


def close(backend):
    cluster_of(backend).close()


def outcome(name, backend, *, sharded):
    cluster = cluster_of(backend)
    device = cluster.sharded() if sharded else cluster.devices[1]
    x, y = tt.tensor(IMAGES, device=device), tt.tensor(DIGITS, device=device)
    gathering.home_with_room = refuse_to_gather
    before = cluster.stats().bytes_received
    with sklearn.config_context(array_api_dispatch=True):
        results = CALLS[name](x, y)
    cluster.synchronize()
    received = (cluster.stats().bytes_received - before) / IMAGES.nbytes
    stayed = all(isinstance(each, tt.Tensor) and each.device == x.device for each in results)
    return Outcome(list(map(np.asarray, results)), CALLS[name](IMAGES, DIGITS), stayed, received)


def ranks_within(array, bytes_for_each, backend, **options):
    """On six workers with so much room for each element of a share. Also the master's traffic."""
    with tt.local(6, backend=backend, memory_limit=array.size // 6 * bytes_for_each) as cluster:
        x = tt.tensor(array, device=cluster.sharded())
        before = cluster.stats()
        result = stats.rankdata(x, **options)
        after = cluster.stats()
        moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
        return result.numpy(), stats.rankdata(array, **options), moved
