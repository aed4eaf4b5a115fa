"""The compiled loop of graph attention: scores, softmax and weighted sums, one node at a time.

The forward pass stores nothing for an edge. The backward pass computes the weights again, which
costs less than reading the rows from memory. All rows but the table's are padded with zeros to
whole cache lines.
"""

import math
from typing import Any

import numpy as np

from hpctrain.graph.ops.interface import NEGATIVE_SLOPE
from hpctrain.numerics.compiled import helper, lean_kernel
from hpctrain.numerics.gathering import prefetch_row, row_start
from hpctrain.numerics.simd import LINE_BYTES, MAX_LINES, add_rows, line_length
from hpctrain.numerics.vectors import add_product, lanes, load, store, total, zeros

OWN_FACTORS = 2  # A node has this many rows of `factors` besides those of its edges.
SPARE_ROWS = 4  # One for the node's own row, and three because rows are multiplied in fours.


@lean_kernel
def attend(
    table: np.ndarray,
    gap: int,
    dst_index: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    vectors: np.ndarray,
    rows: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    gradient: np.ndarray,
    vector_gradient: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Write each head's average of each node's rows to `out`, with the heads side by side.

    `vectors` has a row for each head's sources, and then one for each head's destination. `rows`
    is zeroed space for one node's rows and `SPARE_ROWS`, and `scratch` has three rows that long.

    If `gradient`, which is that of `out`, is not empty, this also adds to `vector_gradient`. Unless
    `factors` is empty, it writes those that `add_to_table` needs.
    """
    heads, width, line = len(vectors) // 2, rows.shape[1], zeros(out, LINE_BYTES)
    weights, slopes, terms = scratch[0], scratch[1], scratch[2]
    for item in range(len(out)):
        first, own = indptr[item], np.int64(dst_index[item])
        count = indptr[item + 1] - first + 1
        for index in range(count):
            row = np.int64(indices[first + index - 1]) if index else own
            if table.shape[1] >= lanes(line):
                _copy(table, row_start(table, gap, row), rows, index * width, line)
            else:
                _copy(table, row_start(table, gap, row), rows, index * width, zeros(out, 1))
        following = min(item + 1, len(out) - 1)
        prefetch_row(table, gap, np.int64(dst_index[following]))
        for head in range(heads):
            # The next node's rows arrive while this node's are in use.
            for edge in range(indptr[following] + head, indptr[following + 1], heads):
                prefetch_row(table, gap, np.int64(indices[edge]))
            source, destination = head * width, (heads + head) * width
            target, one = item * out.shape[1] + source, np.int64(1)
            _dot_products(rows, one, vectors, destination, terms)
            _dot_products(rows, count, vectors, source, weights)
            _softmax(weights, count, terms[0], slopes)
            for column in range(0, width, lanes(line)):
                store(out, target + column, line)
            _add_weighted(rows, count, weights, out, target)
            if len(gradient) == 0:
                continue

            _dot_products(rows, count, gradient, target, terms)
            own_term = _softmax_backward(weights, count, slopes, terms)
            _add_weighted(rows, count, terms, vector_gradient, source)
            if len(factors):
                entry = first - indptr[0] + OWN_FACTORS * item
                for index in range(count):
                    factors[entry + index, head] = weights[index]
                    factors[entry + index, heads + head] = terms[index]
                factors[entry + count, head] = own_term
            terms[0] = own_term
            _add_weighted(rows, one, terms, vector_gradient, destination)


@lean_kernel
def add_to_table(
    dst_index: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    vectors: np.ndarray,
    gradient: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Add to the table's gradient, in its rows from `low` up to `high`.

    `factors` has a row for a node's own row, then one for each edge, with the heads' weights and
    their scores' gradients. The node's last row has the gradients of its terms as a destination.
    """
    heads, width, zero = len(vectors) // 2, out.shape[1], zeros(out, LINE_BYTES)
    for item in range(len(dst_index)):
        first, count = indptr[item], indptr[item + 1] - indptr[item] + 1
        entry, start = first - indptr[0] + OWN_FACTORS * item, item * gradient.shape[1]
        for index in range(count):
            row = np.int64(indices[first + index - 1]) if index else np.int64(dst_index[item])
            if first + index + 2 < len(indices) and low <= indices[first + index + 2] < high:
                prefetch_row(out, 0, np.int64(indices[first + index + 2]))
            own, last = factors[entry + index], factors[entry + count]
            for column in range(0, width if low <= row < high else 0, lanes(zero)):
                sums, scores = load(out, row * width + column, zero), zero
                for head in range(heads):
                    at = head * width + column
                    sums = add_product(sums, load(gradient, start + at, zero), own[head])
                    scores = add_product(scores, load(vectors, at, zero), own[heads + head])
                for head in range(0 if index else heads):
                    values = load(vectors, (heads + head) * width + column, zero)
                    scores = add_product(scores, values, last[head])
                store(out, row * width + column, add_product(sums, scores, out.dtype.type(1)))


@helper
def _copy(table: np.ndarray, start: int, out: np.ndarray, target: int, zero: Any) -> None:
    column, last = 0, table.shape[1] - lanes(zero)
    while column < last:
        store(out, target + column, load(table, start + column, zero))
        column += lanes(zero)
    store(out, target + last, load(table, start + last, zero))


@helper
def _dot_products(
    rows: np.ndarray, count: int, other: np.ndarray, start: int, out: np.ndarray
) -> None:
    """Multiply the first `count` rows by the elements of `other` from `start` on."""
    width, zero = rows.shape[1], zeros(rows, LINE_BYTES)
    for row in range(0, count, 4):
        a = b = c = d = zero
        column = 0
        while column < width:
            factor, position = load(other, start + column, zero), row * width + column
            a = add_product(a, load(rows, position, zero), factor)
            b = add_product(b, load(rows, position + width, zero), factor)
            c = add_product(c, load(rows, position + 2 * width, zero), factor)
            d = add_product(d, load(rows, position + 3 * width, zero), factor)
            column += lanes(zero)
        out[row], out[row + 1], out[row + 2], out[row + 3] = total(a), total(b), total(c), total(d)


@helper
def _softmax(scores: np.ndarray, count: int, own_term: Any, slopes: np.ndarray) -> None:
    """Replace `scores` with `softmax(leaky_relu(scores + own_term))`, and record the slopes."""
    real = scores.dtype.type
    highest, denominator = real(-np.inf), 0.0
    for index in range(count):
        score = scores[index] + own_term
        slopes[index] = real(1) if score > 0 else real(NEGATIVE_SLOPE)
        scores[index] = score * slopes[index]
        highest = max(highest, scores[index])
    for index in range(count):
        scores[index] = math.exp(scores[index] - highest)
        denominator += scores[index]
    factor = real(1 / denominator)
    for index in range(count):
        scores[index] *= factor


@helper
def _softmax_backward(
    weights: np.ndarray, count: int, slopes: np.ndarray, gradient: np.ndarray
) -> Any:
    """Turn the gradient of the weights into that of the scores. Return that of `own_term`."""
    mean = own_term = 0.0
    for index in range(count):
        mean += weights[index] * gradient[index]
    for index in range(count):
        gradient[index] = weights[index] * slopes[index] * (gradient[index] - mean)
        own_term += gradient[index]
    return weights.dtype.type(own_term)


@helper
def _add_weighted(
    rows: np.ndarray, count: int, weights: np.ndarray, out: np.ndarray, target: int
) -> None:
    """Add the weighted sum of the first `count` rows to the elements of `out` from `target` on."""
    width, per_line = rows.shape[1], line_length(rows)
    for first in range(0, count, 64):
        mask = ~np.uint64(0) >> np.uint64(max(0, first + 64 - count))
        for column in range(0, width, MAX_LINES * per_line):
            lines = min(MAX_LINES, (width - column) // per_line)
            starts = target + column, first * width + column, first
            add_rows(out, rows, weights, starts, 1, mask, lines)
