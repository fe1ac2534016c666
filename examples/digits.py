"""Classifies each of scikit-learn's handwritten digits by its nearest other digit.

It runs on the workers in TELETENSOR_WORKERS, or else starts its own: on the GPU if there is one.
"""

from sklearn.datasets import load_digits

import teletensor as tt

BATCH = 256


def main() -> None:
    images, digits = load_digits(return_X_y=True)

    # Grow an index batch by batch, as if the data were streaming in.
    index = tt.empty(0, images.shape[1])
    device = index.device
    where = "GPU" if device.backend == "cupy" else "CPU"
    print(f"running on the {where}: {device.backend} on {device.hardware}, at {device.address}")
    for start in range(0, len(images), BATCH):
        batch = images[start : start + BATCH]
        index.resize_(start + len(batch), index.shape[1])
        index[start:] = batch
    print(f"indexed {index.shape[0]} images of {index.shape[1]} pixels")

    # Pixels that are the same in every image tell no digit from another.
    varies = index.var(dim=0) > 0
    points = index.index_select(1, varies.nonzero().squeeze(1))
    print(f"pixels that vary: {varies.count_nonzero().scalar()!r}")

    # |a - b|^2 = |a|^2 + |b|^2 - 2ab. The diagonal is each digit's distance from itself.
    norms = (points * points).sum(dim=1)
    distances = norms[:, None] + norms - 2 * (points @ points.T)
    distances.view(-1)[:: len(points) + 1] = float("inf")
    nearest = distances.topk(1, dim=1, largest=False).indices.squeeze(1)

    labels = tt.tensor(digits)
    right = (labels.index_select(0, nearest) == labels).count_nonzero().scalar()
    print(f"classified right: {right!r} of {len(digits)}")
    print(f"accuracy: {right / len(digits):.2%}")


if __name__ == "__main__":
    main()
