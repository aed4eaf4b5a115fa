"""The Triton kernels that draw neighbours and relabel ids."""

from __future__ import annotations

import triton
import triton.language as tl

from hpctrain.graph.ops.gpu.launching import Count, Pointer, Tile, kernel, span, words


@triton.jit
def _lists(indptr: Pointer, row: Tile, is_item: Tile) -> Tile:
    """Return where the rows' neighbour lists start, and their lengths."""
    start = tl.load(indptr + row, is_item, 0)
    return start, tl.load(indptr + row + 1, is_item, 0) - start


@triton.jit
def _choose(degree: Tile, key: Tile, fan_out: Count, stream: Count, PICKS: tl.constexpr) -> Tile:
    """Return the positions that each row draws in its list, by Floyd's algorithm."""
    picks = tl.arange(0, PICKS)
    pick = picks[None, :]
    tops = tl.maximum(degree[:, None] - fan_out, 0) + pick
    choices = (((words(key, stream, picks) >> 32) * (tops + 1).to(tl.uint64)) >> 32).to(tl.int64)
    turn = 1
    while turn < fan_out:
        choice = tl.sum(tl.where(pick == turn, choices, 0), 1)
        is_taken = tl.max(((choices == choice[:, None]) & (pick < turn)).to(tl.int32), 1) > 0
        choices = tl.where((pick == turn) & is_taken[:, None], tops, choices)
        turn += 1
    return tl.where(degree[:, None] > fan_out, choices, pick)


@triton.jit
def _store_padded(
    out: Pointer,
    indptr: Pointer,
    drawn: Tile,
    filler: Tile,
    items: Tile,
    count: Count,
    fan_out: Count,
) -> None:
    """Store the rows' neighbours end to end, and fill the rest of `count * fan_out` places."""
    is_item, pick = items < count, tl.arange(0, drawn.shape[1])[None, :]
    offset = tl.load(indptr + items, is_item & (items > 0), 0)
    end = tl.load(indptr + items + 1, is_item, 0)
    spare = tl.load(indptr + count) + items * fan_out - end
    is_drawn = pick < (end - offset)[:, None]
    places = tl.where(is_drawn, offset[:, None], spare[:, None]) + pick
    values = tl.where(is_drawn, drawn, filler[:, None].to(drawn.dtype))
    tl.store(out + places, values, is_item[:, None] & (pick < fan_out))


@kernel
def count_draws(
    indptr: Pointer, rows: Pointer, out: Pointer, count: Count, fan_out: Count, ITEMS: tl.constexpr
) -> None:
    """Write 0, and then the number of neighbours that each row draws."""
    places = span(0, ITEMS)
    is_item = (places > 0) & (places <= count)
    _, degree = _lists(indptr, tl.load(rows + places - 1, is_item, 0).to(tl.int64), is_item)
    tl.store(out + places, tl.minimum(degree, fan_out), places <= count)


@kernel
def draw(
    indptr: Pointer,
    indices: Pointer,
    rows: Pointer,
    keys: Pointer,
    out_indptr: Pointer,
    out: Pointer,
    count: Count,
    fan_out: Count,
    stream: Count,
    PICKS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Write the neighbours of `PaddingOps.sample_padded`."""
    items = span(0, ITEMS)
    row = tl.load(rows + items, items < count, 0).to(tl.int64)
    start, degree = _lists(indptr, row, items < count)
    chosen = _choose(degree, tl.load(keys + items, items < count, 0), fan_out, stream, PICKS)
    is_drawn = tl.arange(0, PICKS)[None, :] < tl.minimum(degree, fan_out)[:, None]
    drawn = tl.load(indices + start[:, None] + chosen, is_drawn, 0)
    _store_padded(out, out_indptr, drawn, row, items, count, fan_out)


@kernel
def draw_rows(
    indptr: Pointer,
    indices: Pointer,
    keys: Pointer,
    nodes: Pointer,
    out: Pointer,
    first: Count,
    count: Count,
    fan_out: Count,
    stream: Count,
    PICKS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Write the result of `PaddingOps.sample_rows`."""
    items, pick = span(0, ITEMS), tl.arange(0, PICKS)[None, :]
    is_item, cells = items < count, out + items * (fan_out + 2)
    row = tl.load(nodes + items, is_item, 0).to(tl.int64) - first
    start, degree = _lists(indptr, row, is_item)
    key, length = tl.load(keys + row, is_item, 0), tl.minimum(degree, fan_out)
    chosen = start[:, None] + _choose(degree, key, fan_out, stream, PICKS)
    drawn = tl.load(indices + chosen, pick < length[:, None], 0)
    tl.store(cells, length.to(drawn.dtype), is_item)
    tl.store(cells + 1, key, is_item)
    tl.store(cells[:, None] + 2 + pick, drawn, is_item[:, None] & (pick < fan_out))


@kernel
def unpack_rows(
    nodes: Pointer,
    drawn: Pointer,
    indptr: Pointer,
    keys: Pointer,
    out: Pointer,
    count: Count,
    fan_out: Count,
    PICKS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Write the `keys`, the first offset, and the nodes followed by their padded neighbours."""
    items, pick = span(0, ITEMS), tl.arange(0, PICKS)[None, :]
    is_item, cells = items < count, drawn + items * (fan_out + 2)
    node = tl.load(nodes + items, is_item, 0)
    tl.store(out + items, node, is_item)
    tl.store(keys + items, tl.load(cells + 1, is_item, 0), is_item)
    tl.store(indptr + items, items, items == 0)
    neighbours = tl.load(cells[:, None] + 2 + pick, is_item[:, None] & (pick < fan_out), 0)
    _store_padded(out + count, indptr, neighbours, node, items, count, fan_out)


@kernel
def mark_new(
    ordered: Pointer,
    cached_places: Pointer,
    cached: Pointer,
    out: Pointer,
    count: Count,
    first: Count,
    stop: Count,
    cached_count: Count,
    ITEMS: tl.constexpr,
) -> None:
    """Write 1 for the first of each run of equal ids that have no row yet, and 0 for the others."""
    items = span(0, ITEMS)
    is_item = items < count
    node = tl.load(ordered + items, is_item, 0)
    is_new = node != tl.load(ordered + items - 1, is_item & (items > 0), -1)
    is_new &= (node < first) | (node >= stop)
    if cached is not None:
        place = tl.load(cached_places + items, is_item, 0)
        is_new &= node != tl.load(cached + place, is_item & (place < cached_count), -1)
    tl.store(out + items, is_new.to(tl.int64), is_item)


@kernel
def write_rows(
    ordered: Pointer,
    order: Pointer,
    new_so_far: Pointer,
    row_of: Pointer,
    cached_places: Pointer,
    cached: Pointer,
    missing: Pointer,
    rows: Pointer,
    count: Count,
    first: Count,
    stop: Count,
    cached_count: Count,
    table_rows: Count,
    ITEMS: tl.constexpr,
) -> None:
    """Write each id's row. List the ids that had none, and fill the list with the largest integer.

    See `relabelling.Resident`.
    """
    items = span(0, ITEMS)
    is_item = items < count
    node = tl.load(ordered + items, is_item, 0)
    number = tl.load(new_so_far + items, is_item, 0)
    before = tl.load(new_so_far + items - 1, is_item & (items > 0), 0)
    spare = tl.load(new_so_far + count - 1) + items - number
    largest = tl.full(node.shape, node.dtype.get_int_max_value(), node.dtype)
    is_new = number > before
    tl.store(missing + tl.where(is_new, before, spare), tl.where(is_new, node, largest), is_item)
    row = table_rows + number - 1
    if cached is not None:
        place = tl.load(cached_places + items, is_item, 0)
        is_cached = node == tl.load(cached + place, is_item & (place < cached_count), -1)
        row = tl.where(is_cached, table_rows - cached_count + place, row)
    is_inside, inside = is_item & (node >= first) & (node < stop), node.to(tl.int64) - first
    if row_of is not None:
        inside = tl.load(row_of + inside, is_inside, 0).to(tl.int64)
    row = tl.where(is_inside, inside, row)
    tl.store(rows + tl.load(order + items, is_item, 0), row.to(node.dtype), is_item)
