"""The layers that PyTorch has in its top-level namespace, with the same arguments."""

from teletensor.nn._activations import celu, hardshrink, prelu, selu
from teletensor.nn._adaptive import adaptive_avg_pool1d
from teletensor.nn._convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from teletensor.nn._margins import cosine_similarity, pairwise_distance, pdist
from teletensor.nn._normalization import (
    group_norm,
    layer_norm,
    native_batch_norm,
    native_group_norm,
    native_layer_norm,
    rms_norm,
)
from teletensor.nn._patches import pixel_shuffle, pixel_unshuffle
from teletensor.nn._pooling import avg_pool1d, max_pool1d, max_pool3d

__all__ = [
    "adaptive_avg_pool1d",
    "avg_pool1d",
    "celu",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "group_norm",
    "hardshrink",
    "layer_norm",
    "max_pool1d",
    "max_pool3d",
    "native_batch_norm",
    "native_group_norm",
    "native_layer_norm",
    "pairwise_distance",
    "pdist",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "rms_norm",
    "selu",
]
