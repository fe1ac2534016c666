"""Trains a small network on handwritten digits, with each step compiled into one message.

It runs on the first worker in TELETENSOR_WORKERS, or else starts its own: on the GPU if there is
one. The digits come with scikit-learn.
"""

import math
import time
from collections.abc import Callable

from sklearn.datasets import load_digits

import teletensor as tt

BATCH, HIDDEN, STEPS, TRAINED = 100, 64, 600, 1500


def forward(weights: list[tt.Tensor], x: tt.Tensor) -> tuple[tt.Tensor, tt.Tensor]:
    hidden = (x @ weights[0]).tanh()
    return hidden, (hidden @ weights[1]).softmax(1)


def step(weights: list[tt.Tensor], x: tt.Tensor, wanted: tt.Tensor, rate: float) -> None:
    """Gradient descent on the cross entropy, in place, with new noise on the pixels each time."""
    x = x + 0.1 * tt.randn_like(x)
    hidden, chances = forward(weights, x)
    error = (chances - wanted) / len(x)
    weights[0] -= rate * (x.T @ (error @ weights[1].T * (1 - hidden * hidden)))
    weights[1] -= rate * (hidden.T @ error)


def train(
    label: str,
    take_step: Callable[[list[tt.Tensor], tt.Tensor, tt.Tensor, float], None],
    images: tt.Tensor,
    digits: tt.Tensor,
) -> None:
    tt.manual_seed(0)
    weights = [tt.randn(64, HIDDEN) / 8, tt.randn(HIDDEN, 10) / 8]
    wanted = (digits[:, None] == tt.arange(10)).float()
    start = time.perf_counter()
    for number in range(STEPS):
        rows = slice(first := number * BATCH % TRAINED, first + BATCH)
        rate = 0.5 * (1 + math.cos(math.pi * number / STEPS))  # A new float needs no new trace.
        take_step(weights, images[rows], wanted[rows], rate)
    guesses = forward(weights, images[TRAINED:])[1].argmax(1)
    accuracy = (guesses == digits[TRAINED:]).float().mean().item()
    print(f"{label}: {accuracy:.1%} of unseen digits right, in {time.perf_counter() - start:.2f} s")


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    images, digits = tt.tensor(pixels / 16, dtype=tt.float32), tt.tensor(labels)
    compiled = tt.compile(step)
    train("plain", step, images, digits)
    train("compiled", compiled, images, digits)
    weights = [tt.zeros(64, HIDDEN), tt.zeros(HIDDEN, 10)]
    print(compiled.explain(weights, images[:BATCH], tt.zeros(BATCH, 10), 0.1))


if __name__ == "__main__":
    main()
