"""Noisy 32x32 drawings of four shapes, for training and testing shapes.onnx."""

import numpy as np

NAMES = ["circle", "square", "triangle", "cross"]
SIZE = 32


def draw(count, seed):
    """Images as float32 [count, 1, 32, 32] from 0 to 1, and the index in NAMES of each."""
    random = np.random.default_rng(seed)
    labels = random.integers(len(NAMES), size=count)

    def uniform(low, high):
        return random.uniform(low, high, (count, 1, 1))

    rows, columns = np.indices((SIZE, SIZE))
    down, right = rows - uniform(12, 20), columns - uniform(12, 20)
    angle, radius = uniform(0, 2 * np.pi), uniform(6, 11)
    x = (right * np.cos(angle) - down * np.sin(angle)) / radius
    y = (right * np.sin(angle) + down * np.cos(angle)) / radius
    far, near = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    # Each is below 1 inside its shape.
    distances = [
        np.hypot(x, y),
        far / 0.8,
        np.maximum(-2 * y, y + np.sqrt(3) * abs(x)) / 1.2,
        np.maximum(far, near / 0.3),
    ]
    ink = np.clip((1 - np.choose(labels[:, None, None], distances)) * radius + 0.5, 0, 1)
    images = ink * uniform(0.4, 0.8) + uniform(0, 0.2) + random.normal(0, 0.08, ink.shape)
    return images.clip(0, 1).astype(np.float32)[:, None], labels
