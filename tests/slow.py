"""Slow, obvious versions of the ops and the scorer, written from their definitions."""

import itertools
import math

import numpy as np


def half_up(value):
    return math.floor(value + 0.5)


def hog(image, cell):
    """(C, H, W) pixels in 0..255, and a cell's (height, width) -> (31, h - 2, w - 2)."""
    image = image.astype(np.float64)
    _, height, width = image.shape
    h, w = half_up(height / cell[0]), half_up(width / cell[1])
    directions = np.round([[math.cos(k * math.pi / 9), math.sin(k * math.pi / 9)] for k in range(9)], 4)
    bins = np.zeros((18, h, w))
    for y, x in itertools.product(range(1, round(h * cell[0]) - 1), range(1, round(w * cell[1]) - 1)):
        v, u = min(y, height - 2), min(x, width - 2)
        gradients = np.stack([image[:, v, u + 1] - image[:, v, u - 1], image[:, v + 1, u] - image[:, v - 1, u]], 1)
        gradient = gradients[(gradients**2).sum(1).argmax()]
        projections = (directions * gradient).sum(1)
        k = np.abs(projections).argmax()
        down = (1 - np.abs((y + 0.5) / cell[0] - 0.5 - np.arange(h))).clip(min=0)
        across = (1 - np.abs((x + 0.5) / cell[1] - 0.5 - np.arange(w))).clip(min=0)
        bins[k + 9 * (projections[k] < 0)] += np.outer(down, across) * np.hypot(*gradient)
    unsigned = bins[:9] + bins[9:]
    energy = (unsigned**2).sum(0)
    features = np.zeros((31, h - 2, w - 2))
    for y, x in itertools.product(range(h - 2), range(w - 2)):
        for j, (dy, dx) in enumerate([(1, 1), (0, 1), (1, 0), (0, 0)]):
            factor = (energy[y + dy : y + dy + 2, x + dx : x + dx + 2].sum() + 1e-4) ** -0.5
            signed = np.minimum(bins[:, y + 1, x + 1] * factor, 0.2)
            features[:18, y, x] += 0.5 * signed
            features[18:27, y, x] += 0.5 * np.minimum(unsigned[:, y + 1, x + 1] * factor, 0.2)
            features[27 + j, y, x] = 0.2357 * signed.sum()
    return features


def best_move(response_at, y, x, deformation, radius):
    """The best score of a part anchored at (y, x). `response_at` is -inf where the part cannot be."""
    a, b, c, d = deformation
    moves = itertools.product(range(-radius, radius + 1), repeat=2)
    return max(response_at(y - dy, x - dx) - (a * dx * dx + b * dx + c * dy * dy + d * dy) for dy, dx in moves)


def distance_transform(response, deformation, radius):
    height, width = response.shape

    def at(y, x):
        return response[y, x] if 0 <= y < height and 0 <= x < width else -math.inf

    return np.array([[best_move(at, y, x, deformation, radius) for x in range(width)] for y in range(height)])


def nms(boxes, scores, max_overlap):
    kept = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        x1, y1, x2, y2 = boxes[i]
        shared = (
            max(min(x2, u2) - max(x1, u1), 0) * max(min(y2, v2) - max(y1, v1), 0)
            for u1, v1, u2, v2 in (boxes[k] for k in kept)
        )
        if all(area <= max_overlap * (x2 - x1) * (y2 - y1) for area in shared):
            kept.append(i)
    return kept


def root_scores(level, component, outside, radius):
    """{(y, x): score} of every placement of one unmirrored component on one level."""
    root, parts, deformations, offsets = (block.detach().numpy() for block in component.weights())
    top, left = component.padding

    def responder(features, weights):
        padded = np.tile(outside.numpy(), (features.shape[0] + 2 * top, features.shape[1] + 2 * left, 1))
        padded[top : top + features.shape[0], left : left + features.shape[1]] = features.numpy()
        h, w, _ = weights.shape
        table = {
            (y - top, x - left): float((padded[y : y + h, x : x + w] * weights).sum())
            for y, x in itertools.product(range(padded.shape[0] - h + 1), range(padded.shape[1] - w + 1))
        }
        return table, lambda y, x: table.get((y, x), -math.inf)

    offset = offsets[min(level.octave - component.first_octave, len(offsets) - 1)]
    scores = {cell: response + offset for cell, response in responder(level.roots, root)[0].items()}
    for weights, (ay, ax), deformation in zip(parts, component.anchors.tolist(), deformations, strict=True):
        table, at = responder(level.parts, weights)
        scores = {
            (y, x): score + best_move(at, 2 * y + ay, 2 * x + ax, deformation, radius)
            for (y, x), score in scores.items()
            if (2 * y + ay, 2 * x + ax) in table
        }
    return scores
