"""The compiled loops over a table's rows. A place of -1 stands for a row that does not exist."""

import numpy as np

from hpctrain.numerics.compiled import lean_kernel, mix
from hpctrain.numerics.gathering import prefetch_row
from hpctrain.numerics.keyed import GAMMA

SGD, ADAGRAD, ADAM = range(3)
BETAS = (0.9, 0.999)
_AHEAD = 16


@lean_kernel
def initialise(ids: np.ndarray, stream: np.uint64, bound: float, out: np.ndarray) -> None:
    for row in range(len(ids)):
        counter = mix(np.uint64(ids[row]) * GAMMA + stream)
        for column in range(out.shape[1]):
            word = mix(counter + np.uint64(column) * GAMMA) >> np.uint64(40)
            out[row, column] = (np.int32(word) * 2.0**-23 - 1) * bound


@lean_kernel
def gather(table: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for position in range(len(places)):
        prefetch_row(table, 0, np.int64(places[min(position + _AHEAD, len(places) - 1)]))
        target = out[position]
        if places[position] < 0:
            for column in range(len(target)):
                target[column] = 0
        else:
            source = table[places[position]]
            for column in range(len(target)):
                target[column] = source[column]


@lean_kernel
def add_rows(rows: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for position in range(len(places)):
        source, target = rows[position], out[places[position]]
        for column in range(len(source)):
            target[column] += source[column]


@lean_kernel
def copy_spans(
    flat: np.ndarray, message: np.ndarray, starts: np.ndarray, sizes: np.ndarray, packs: bool
) -> None:
    """Copy the bytes of `flat`, in order, to spans of `message` if `packs`, or else from them."""
    done = 0
    for span in range(len(starts)):
        mine, theirs = flat[done : done + sizes[span]], message[starts[span] :]
        source, target = (mine, theirs) if packs else (theirs, mine)
        for position in range(len(mine)):
            target[position] = source[position]
        done += sizes[span]


@lean_kernel
def update(
    kind: int,
    rate: float,
    places: np.ndarray,
    gradients: np.ndarray,
    weights: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    """Apply the update of torch's SGD, Adagrad or SparseAdam. The places must be distinct."""
    real, width = weights.dtype.type, weights.shape[1]
    step, decay_first, decay_second = real(rate), real(1 - BETAS[0]), real(1 - BETAS[1])
    for position in range(len(places)):
        upcoming = np.int64(places[min(position + _AHEAD, len(places) - 1)])
        prefetch_row(weights, 0, upcoming)
        if kind != SGD:
            prefetch_row(first, 0, upcoming)
        if kind == ADAM:
            prefetch_row(second, 0, upcoming)
        if places[position] < 0:
            continue
        row, gradient = weights[places[position]], gradients[position]
        if kind == SGD:
            for column in range(width):
                row[column] -= step * gradient[column]
        elif kind == ADAGRAD:
            sums = first[places[position]]
            for column in range(width):
                sums[column] += gradient[column] * gradient[column]
                row[column] -= step * gradient[column] / (np.sqrt(sums[column]) + real(1e-10))
        else:
            means, squares = first[places[position]], second[places[position]]
            for column in range(width):
                value = gradient[column]
                means[column] += (value - means[column]) * decay_first
                squares[column] += (value * value - squares[column]) * decay_second
                row[column] -= step * means[column] / (np.sqrt(squares[column]) + real(1e-8))
