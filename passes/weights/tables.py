"""Recognises tables that a formula gave, by an exact regularity that one step of training would destroy.

Each function takes an array that may be mapped from a file, and reads only a sample of a large one.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array

_MOST_READ = 2**20
_SAMPLES = 64
# The attenuation of a designed filter, which the noise in a learned one never reaches.
_STOP_BAND = 1e-3
_SHORTEST_FILTER = 32
_SMALLEST_GRID = 16


def is_sinusoids(table: Array) -> bool:
    """Return whether it samples sinusoids of many frequencies, as a Fourier basis or a position table does.

    Whatever its amplitude and phase, a sinusoid has x[k-1] + x[k+1] = 2 cos(w) x[k]. So a window is no
    obstacle, since it only gives each line an amplitude.
    """
    table = table.squeeze()
    while table.ndim > 2 and 2 in table.shape:  # Real and imaginary parts.
        table = table[(slice(None),) * table.shape.index(2) + (0,)]
    if table.ndim < 2:
        return False
    corners = (_first_steps(np.moveaxis(table, axis, 0)) for axis in (0, -1))
    # The first rows may be scaled or blanked, and sines may alternate with cosines.
    return any(
        _oscillates(corner[start::step][:4], _rounding(table))
        for corner, start, step in itertools.product(corners, (0, 1, 2), (1, 2))
    )


def _first_steps(table: Array) -> Array:
    lines = np.unravel_index(_spread(math.prod(table.shape[1:]), _SAMPLES), table.shape[1:])
    return np.asarray([step[lines] for step in table[:9]], np.float64)


def _oscillates(rows: Array, rounding: float) -> bool:
    if len(rows) < 4 or not 0 < (peak := np.abs(rows).max()) < np.inf:
        return False
    middle, around = rows[1:3], rows[:2] + rows[2:]
    energy = (middle**2).sum(0)
    factor = (middle * around).sum(0) / np.maximum(energy, (rounding * peak) ** 2)
    if np.abs(around - factor * middle).max() > 4 * rounding * peak:
        return False
    clear = factor[energy > (0.05 * peak) ** 2]
    return len(clear) >= 3 and bool(np.ptp(clear) > 0.1 and np.abs(clear).max() < 2.1)


def is_designed_filters(kernel: Array) -> bool:
    """Return whether each long filter has a stop band, as wavelets do, or all filters are one blur."""
    if kernel.ndim > 2 and kernel.shape[1] == 1 and kernel.size <= _MOST_READ and _is_blur(kernel):
        return True
    filters = np.atleast_2d(kernel.squeeze())
    if filters.ndim > 2 or not _SHORTEST_FILTER <= filters.shape[1] <= _MOST_READ // _SAMPLES:
        return False
    sample = filters[_spread(len(filters), 8)].astype(np.float64)
    spectra = np.abs(np.fft.rfft(sample))
    stops = np.quantile(spectra, 0.25, axis=1) < _STOP_BAND * spectra.max(1)
    return bool(stops.all() and np.ptp(sample, axis=1).all())


def _is_blur(kernel: Array) -> bool:
    first = kernel[0].astype(np.float64)
    is_average = first.min() > 0 and first.size > 2 and abs(first.sum() - 1) < _rounding(kernel)
    return bool(is_average and (kernel == kernel[0]).all() and np.allclose(first, np.flip(first)))


def is_stencil(kernel: Array) -> bool:
    """Return whether each small filter mirrors itself up to sign, and some sum to 0, as Sobel's do."""
    if kernel.ndim < 3 or kernel.size > _SAMPLES**2:
        return False
    filters = kernel.reshape(math.prod(kernel.shape[:2]), -1).astype(np.float64)
    filters = filters[filters.any(1)]
    mirrored = (filters == filters[:, ::-1]).all(1) | (filters == -filters[:, ::-1]).all(1)
    return bool(mirrored.all() and (filters.sum(1) == 0).any())


def is_filter_bank(table: Array) -> bool:
    """Return whether it holds humps that follow each other along a scale, as mel filters do."""
    table = table.squeeze()
    if table.ndim != 2 or min(table.shape) < 3 or table.size > _MOST_READ or table[0].min() < 0:
        return False
    bank = (table if len(table) < table.shape[1] else table.T).astype(np.float64)
    bank = bank[bank.any(1)]  # A narrow filter may fall between two bins.
    if len(bank) < 3 or bank.min() < 0 or len(np.unique(bank)) < 3:
        return False
    starts, ends = (bank > 0).argmax(1), -(bank[:, ::-1] > 0).argmax(1)
    advance = all((np.diff(edges) >= 0).all() and edges[-1] > edges[0] for edges in (starts, ends))
    return advance and all(map(_is_hump, bank))


def is_window(table: Array) -> bool:
    """Return whether it is one symmetric hump. A periodic window lacks its last entry."""
    if not 5 <= table.size <= _MOST_READ or table.size not in table.shape:
        return False
    window = table.ravel().astype(np.float64)
    if not 0 < window.max() < np.inf or np.ptp(window) < window.max() / 4:
        return False
    window = np.trim_zeros(np.where(np.abs(window) < 1e-6 * window.max(), 0, window))
    slack = _rounding(table) * window.max()
    is_symmetric = any(np.abs(x - x[::-1]).max(initial=0) <= slack for x in (window, window[1:]))
    return len(window) >= 4 and is_symmetric and bool(np.ptp(window)) and _is_hump(window, slack)


def _is_hump(line: Array, slack: float = 0) -> bool:
    top, slopes = line.argmax(), np.diff(line)
    return bool(line.min() >= 0 and (slopes[:top] >= -slack).all() and (slopes[top:] <= slack).all())


def is_ramp(table: Array) -> bool:
    """Return whether it is a vector of evenly spaced numbers."""
    if not 3 <= table.size <= _MOST_READ or table.size not in table.shape:
        return False
    return _is_even(table.ravel(), _rounding(table))


def is_monotonic(table: Array) -> bool:
    """Return whether it is a vector that only rises or only falls, and too long to do so by chance."""
    if not 10 <= table.size <= _MOST_READ or table.size not in table.shape:
        return False
    slopes = np.diff(table.ravel().astype(np.float64))
    return bool((slopes > 0).all() or (slopes < 0).all())


def is_noisy(table: Array) -> bool:
    """Return whether it starts with many unordered numbers of both signs, as learned weights do."""
    head = table.flat[:_SAMPLES].astype(np.float64)
    is_varied = len(np.unique(head)) > max(8, len(head) // 2)
    return is_varied and bool(head.min() < 0 < head.max()) and not is_monotonic(head)


def is_mesh(table: Array) -> bool:
    """Return whether one short axis holds the coordinates of all the points of a regular grid."""
    if not _repeats(table):
        return False
    for axis in (axis for axis, size in enumerate(table.shape) if 2 <= size <= 4):
        points = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1).astype(np.float64)
        scales = [scale for coordinate in points if len(scale := np.unique(coordinate)) > 1]
        is_regular = len(scales) >= 2 and all(len(x) > 2 and _is_even(x, _rounding(table)) for x in scales)
        if is_regular and np.unique(points, axis=1).shape[1] == math.prod(map(len, scales)):
            return True
    return False


def is_anchors(table: Array) -> bool:
    """Return whether it repeats a few whole or half numbers, or in a matrix a few positive ones."""
    if not _repeats(table):
        return False
    levels = np.unique(table.astype(np.float64))
    # Fresh weights are all alike or 0 and 1, and a state space model's start at -1, -2 and so on.
    if len(levels) < 2 or levels.tolist() == [0, 1] or levels[-1] <= 0:
        return False
    if (2 * levels % 1 == 0).all():
        return 2 * len(levels) <= table.size
    return table.size not in table.shape and levels[0] >= 0 and 4 * len(levels) <= table.size


def _repeats(table: Array) -> bool:
    if not _SMALLEST_GRID <= table.size <= _MOST_READ:
        return False
    head = table.flat[:4096].astype(np.float64)
    return 4 * len(np.unique(head)) <= 3 * len(head)


def _is_even(line: Array, rounding: float) -> bool:
    line = line.astype(np.float64)
    error = np.abs(line - np.linspace(line[0], line[-1], len(line))).max()
    return bool(error <= rounding * np.abs(line).max() < abs(line[-1] - line[0]) / 8)


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _rounding(table: Array) -> float:
    """Return how far an entry may lie from its formula, as a fraction of the largest."""
    return 3e-5 if table.itemsize > 2 else 1e-3 if table.dtype == np.float16 else 8e-3
