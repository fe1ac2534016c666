"""The layers of `nn.functional`, at the sizes of common models. `T` is teletensor or torch."""

from everyday_cases import Below, Normal, case


def half(*shape):
    return Normal(shape, "bfloat16")


def distinct(kind, count):
    """Inputs of one kind are one tensor, which the cache would then serve twice."""
    return [kind._replace(scale=1 - n / 8) for n in range(count)]


def layer(name, *inputs, channels_last=False, **options):
    """With `channels_last`, inputs of 4 dimensions are given as (N, H, W, C)."""

    def call(T, *tensors):
        if channels_last:
            tensors = [x.permute(0, 3, 1, 2) if x.ndim == 4 else x for x in tensors]
        return getattr(T.nn.functional, name)(*tensors, **options)

    return case(call, *inputs)


def trained_batch_norm(T, x, weight, bias):
    return T.nn.functional.batch_norm(x, None, None, weight, bias, training=True)


def layer_norm(T, x, weight, bias):
    return T.nn.functional.layer_norm(x, weight.shape, weight, bias)


def rms_norm(T, x, weight):
    return T.nn.functional.rms_norm(x, weight.shape, weight)


def group_norm(T, x, weight, bias):
    return T.nn.functional.group_norm(x, 32, weight, bias)


TOKENS, WIDTH = half(32768, 4096), half(4096)
IMAGES, CHANNELS = half(256, 128, 56, 56), half(128)
PIXELS = half(256, 56, 56, 128)
ATTENTION = "scaled_dot_product_attention"

LAYERS = {
    "linear": layer("linear", TOKENS, half(4096, 4096), WIDTH),
    "embedding": layer("embedding", Below(32768, (16, 2048)), TOKENS),
    "gelu": layer("gelu", TOKENS),
    "silu": layer("silu", TOKENS),
    "normalize": layer("normalize", TOKENS),
    "layer_norm": case(layer_norm, TOKENS, WIDTH, WIDTH),
    "rms_norm": case(rms_norm, TOKENS, WIDTH),
    "group_norm": case(group_norm, IMAGES, CHANNELS, CHANNELS),
    "batch_norm, training": case(trained_batch_norm, IMAGES, CHANNELS, CHANNELS),
    "cross_entropy": layer("cross_entropy", Normal((4096, 50257)), Below(50257, (4096,))),
    "mse_loss": layer("mse_loss", *distinct(TOKENS, 2)),
    "pad": layer("pad", IMAGES, pad=(1, 1, 1, 1)),
    "pad, reflect": layer("pad", IMAGES, pad=(3, 3, 3, 3), mode="reflect"),
    "interpolate, nearest": layer("interpolate", IMAGES, scale_factor=2),
    "interpolate, bilinear": layer("interpolate", IMAGES, scale_factor=2, mode="bilinear"),
    "max_pool2d, channels last": layer(
        "max_pool2d", PIXELS, channels_last=True, kernel_size=3, stride=2, padding=1
    ),
    "max_pool3d": layer("max_pool3d", IMAGES, kernel_size=2),
    "adaptive_avg_pool2d": layer("adaptive_avg_pool2d", IMAGES, output_size=6),
    "conv2d, channels last": layer(
        "conv2d", PIXELS, half(128, 3, 3, 128), CHANNELS, channels_last=True, padding=1
    ),
    "attention, causal": layer(ATTENTION, *distinct(half(8, 32, 2048, 64), 3), is_causal=True),
    "attention, one query": layer(
        ATTENTION, half(32, 32, 1, 128), *distinct(half(32, 8, 2048, 128), 2), enable_gqa=True
    ),
    "attention, float32": layer(ATTENTION, *distinct(Normal((8, 12, 1024, 64)), 3), is_causal=True),
}
