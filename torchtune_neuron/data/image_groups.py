"""Keeps the rows of one image together: in a shuffled order, and on one side of a validation split."""

from collections.abc import Hashable, Sequence

import numpy as np

from torchtune_neuron.data.dataset import Part

_ROWS_TOGETHER = 4  # more would share more computation, and leave a step fewer different images


def regrouped(images: Sequence[Hashable], random: np.random.RandomState) -> np.ndarray:
    """Returns an order of shuffled rows in which a few rows of each image are neighbours.

    `images` identifies each row's first image, and is false for a row without one.
    """
    runs: list[list[int]] = []
    latest: dict[Hashable, list[int]] = {}
    for row, image in enumerate(images):
        if not image or image not in latest or len(latest[image]) == _ROWS_TOGETHER:
            latest[image] = []
            runs.append(latest[image])
        latest[image].append(row)
    return np.array([row for run in random.permutation(len(runs)) for row in runs[run]], np.int64)


def linked_groups(parts: list[Part]) -> list[np.ndarray]:
    """Numbers each part's stored samples so that equal samples, and those that share any image, have one number."""
    parents: dict[int, int] = {}

    def root(node: int) -> int:
        while (parent := parents.get(node, node)) != node:
            parents[node] = node = parents.get(parent, parent)
        return node

    for part in parts:
        samples = part.store.samples["digest"][part.store.images["sample"]]
        for sample, image in zip(samples.tolist(), part.store.images["digest"].tolist(), strict=True):
            parents[root(sample)] = root(image)
    return [np.array(list(map(root, part.store.samples["digest"].tolist())), np.uint64) for part in parts]
