"""The Triton kernels of the layers. None adds atomically, so their results are repeatable."""

from __future__ import annotations

import triton
import triton.language as tl

from hpctrain.graph.ops import interface
from hpctrain.graph.ops.gpu.launching import Count, Pointer, Tile, kernel, span, words

_SLOPE = tl.constexpr(interface.NEGATIVE_SLOPE)
_LEVELS = tl.constexpr(interface.DROPOUT_LEVELS)
_EDGES = tl.constexpr(8)  # A loop's pass takes this many edges of each segment.


@triton.jit
def _segments(indptr: Pointer, items: Tile, count: Count) -> Tile:
    """Return the segments' first edges and their lengths."""
    start = tl.load(indptr + items, items < count, 0)
    return start, tl.load(indptr + items + 1, items < count, 0) - start


@triton.jit
def _next_edges(start: Tile, length: Tile, done: Tile) -> Tile:
    """Return the next edges of each segment, and which of them exist."""
    places = done + tl.arange(0, _EDGES)[None, :]
    return start[:, None] + places, places < length[:, None]


@triton.jit
def _read(
    table: Pointer, extra: Pointer, rows: Count, width: Tile, row: Tile, column: Tile, mask: Tile
) -> Tile:
    """Return values from `table`, or from `extra` for the rows after the table's last."""
    row = row.to(tl.int64)
    if extra is None:
        return tl.load(table + row * width + column, mask, 0)
    else:
        near = tl.load(table + row * width + column, mask & (row < rows), 0)
        far = tl.load(extra + (row - rows) * width + column, mask & (row >= rows), 0)
        return tl.where(row < rows, near, far)


@kernel
def sum_rows(
    table: Pointer,
    extra: Pointer,
    indptr: Pointer,
    indices: Pointer,
    weights: Pointer,
    scales: Pointer,
    own_index: Pointer,
    own_weights: Pointer,
    out: Pointer,
    count: Count,
    rows: Count,
    width: int,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each segment's sum of rows.

    With `own_weights` it writes the aggregation `WeightedSum`, and with only `own_index`, `Mean`.
    """
    real: tl.constexpr = out.dtype.element_ty
    items, columns = span(0, ITEMS), span(1, COLUMNS)
    start, length = _segments(indptr, items, count)
    terms = tl.zeros((ITEMS, _EDGES, COLUMNS), real)
    done, longest, column = 0, tl.max(length), columns[None, None, :]
    while done < longest:
        edges, is_edge = _next_edges(start, length, done)
        row, mask = tl.load(indices + edges, is_edge, 0), is_edge[:, :, None] & (column < width)
        values = _read(table, extra, rows, width, row[:, :, None], column, mask).to(real)
        if weights is not None:
            values *= tl.load(weights + edges, is_edge, 0)[:, :, None]
        terms += values
        done += _EDGES
    total, is_item = tl.sum(terms, 1), items < count
    is_cell = is_item[:, None] & (columns[None, :] < width)
    cells = out + items[:, None] * width + columns[None, :]
    if own_index is not None:
        own_row = tl.load(own_index + items, is_item, 0)[:, None]
        own = _read(table, extra, rows, width, own_row, columns[None, :], is_cell).to(real)
        if own_weights is None:
            cells += items[:, None] * width
            tl.store(cells, own, is_cell)
            cells += width
            total /= tl.maximum(length, 1).to(real)[:, None]
        else:
            total *= tl.load(scales + items, is_item, 0)[:, None]
            total += own * tl.load(own_weights + items, is_item, 0)[:, None]
    tl.store(cells, total, is_cell)


@kernel
def dot_rows(
    table: Pointer,
    indices: Pointer,
    others: Pointer,
    other_indices: Pointer,
    out: Pointer,
    count: Count,
    width: int,
    COLUMNS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Write the dot product of `table[indices[e]]` and `others[other_indices[e]]` for each e."""
    items = span(0, ITEMS)
    is_item = items < count
    first = table + tl.load(indices + items, is_item, 0).to(tl.int64)[:, None] * width
    second = others + tl.load(other_indices + items, is_item, 0).to(tl.int64)[:, None] * width
    terms, done = tl.zeros((ITEMS, COLUMNS), out.dtype.element_ty), 0
    while done < width:
        columns = done + tl.arange(0, COLUMNS)[None, :]
        mask = is_item[:, None] & (columns < width)
        terms += tl.load(first + columns, mask, 0) * tl.load(second + columns, mask, 0)
        done += COLUMNS
    tl.store(out + items, tl.sum(terms, 1), is_item)


@triton.jit
def _scores(src_terms: Pointer, dst: Tile, indices: Pointer, edges: Tile, is_edge: Tile) -> Tile:
    """Return the edges' scores, which are minus infinity where there is no edge."""
    terms = tl.load(src_terms + tl.load(indices + edges, is_edge, 0), is_edge, 0) + dst[:, None]
    return tl.where(is_edge, tl.where(terms > 0, terms, terms * _SLOPE), float("-inf"))


@kernel
def attend(
    src_terms: Pointer,
    dst_terms: Pointer,
    indptr: Pointer,
    indices: Pointer,
    out: Pointer,
    count: Count,
    ITEMS: tl.constexpr,
) -> None:
    """Write one head's weight for each edge: the softmax of the scores. No segment is empty."""
    items = span(0, ITEMS)
    start, length = _segments(indptr, items, count)
    dst = tl.load(dst_terms + items, items < count, 0)
    highest = tl.where(length > 0, float("-inf"), tl.zeros_like(dst))
    total, done, longest = tl.zeros_like(dst), 0, tl.max(length)
    while done < longest:
        edges, is_edge = _next_edges(start, length, done)
        scores = _scores(src_terms, dst, indices, edges, is_edge)
        raised = tl.maximum(highest, tl.max(scores, 1))
        total = total * tl.exp(highest - raised) + tl.sum(tl.exp(scores - raised[:, None]), 1)
        highest = raised
        done += _EDGES
    total, done = tl.where(length > 0, total, 1), 0
    while done < longest:
        edges, is_edge = _next_edges(start, length, done)
        scores = _scores(src_terms, dst, indices, edges, is_edge)
        tl.store(out + edges, tl.exp(scores - highest[:, None]) / total[:, None], is_edge)
        done += _EDGES


@kernel
def attend_backward(
    src_terms: Pointer,
    dst_terms: Pointer,
    indptr: Pointer,
    indices: Pointer,
    weights: Pointer,
    gradient: Pointer,
    of_edges: Pointer,
    of_dst: Pointer,
    count: Count,
    ITEMS: tl.constexpr,
) -> None:
    """Given the weights' gradient, write that of each edge's sum of terms, and of `dst_terms`."""
    items = span(0, ITEMS)
    start, length = _segments(indptr, items, count)
    dst = tl.load(dst_terms + items, items < count, 0)
    mean, done, longest = tl.zeros_like(dst), 0, tl.max(length)
    while done < longest:
        edges, is_edge = _next_edges(start, length, done)
        weight = tl.load(weights + edges, is_edge, 0)
        mean += tl.sum(weight * tl.load(gradient + edges, is_edge, 0), 1)
        done += _EDGES
    total, done = tl.zeros_like(dst), 0
    while done < longest:
        edges, is_edge = _next_edges(start, length, done)
        weight = tl.load(weights + edges, is_edge, 0)
        change = weight * (tl.load(gradient + edges, is_edge, 0) - mean[:, None])
        is_positive = _scores(src_terms, dst, indices, edges, is_edge) > 0
        change = tl.where(is_positive, change, change * _SLOPE)
        tl.store(of_edges + edges, change, is_edge)
        total += tl.sum(change, 1)
        done += _EDGES
    tl.store(of_dst + items, total, items < count)


@triton.jit
def _scaled(values: Tile, threshold: Count) -> Tile:
    return values / (1 - threshold.to(values.dtype) / _LEVELS)


@kernel
def activate(
    h: Pointer,
    keys: Pointer,
    out: Pointer,
    count: Count,
    width: int,
    stream: Count,
    threshold: Count,
    ITEMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `dropout(relu(h))`. A word's 16-bit quarters are the draws of four units."""
    items, columns = span(0, ITEMS), span(1, COLUMNS)
    cells = items[:, None] * width + columns[None, :]
    is_cell = (items[:, None] < count) & (columns[None, :] < width)
    bits = words(tl.load(keys + items, items < count, 0), stream, columns // 4)
    draws = ((bits >> (columns % 4 * 16).to(tl.uint64)[None, :]) & 0xFFFF).to(tl.int32)
    values = tl.load(h + cells, is_cell, 0)
    is_zero = (values <= 0) | (draws < threshold)
    tl.store(out + cells, tl.where(is_zero, 0, _scaled(values, threshold)), is_cell)


@kernel
def activate_backward(
    activated: Pointer,
    gradient: Pointer,
    out: Pointer,
    count: Count,
    threshold: Count,
    ITEMS: tl.constexpr,
) -> None:
    items = span(0, ITEMS)
    is_active = tl.load(activated + items, items < count, 0) > 0
    values = _scaled(tl.load(gradient + items, items < count, 0), threshold)
    tl.store(out + items, tl.where(is_active, values, 0), items < count)
