"""The Triton kernels that draw neighbours and relabel ids."""

from __future__ import annotations

import triton
import triton.language as tl

from hpctrain.graph.ops.gpu.launching import Count, Pointer, Tile, kernel, span, words


@triton.jit
def _lists(indptr: Pointer, rows: Pointer, items: Tile, is_item: Tile) -> Tile:
    """Return the items' rows, where their neighbour lists start, and the lists' lengths."""
    row = tl.load(rows + items, is_item, 0).to(tl.int64)
    start = tl.load(indptr + row, is_item, 0)
    return row, start, tl.load(indptr + row + 1, is_item, 0) - start


@kernel
def count_draws(
    indptr: Pointer, rows: Pointer, out: Pointer, count: Count, fan_out: Count, ITEMS: tl.constexpr
) -> None:
    """Write 0, and then the number of neighbours that each row draws."""
    places = span(0, ITEMS)
    _, _, degrees = _lists(indptr, rows, places - 1, (places > 0) & (places <= count))
    tl.store(out + places, tl.minimum(degrees, fan_out), places <= count)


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
    """Sample with Floyd's algorithm. `out` has room for `fan_out` neighbours of each row.

    The room that is left over comes last, and is filled with the numbers of the rows.
    """
    items, picks = span(0, ITEMS), tl.arange(0, PICKS)
    is_item = items < count
    row, start, degree = _lists(indptr, rows, items, is_item)
    pick, degrees = picks[None, :], degree[:, None]
    tops = tl.maximum(degrees - fan_out, 0) + pick
    bits = words(tl.load(keys + items, is_item, 0), stream, picks) >> 32
    choices = ((bits * (tops + 1).to(tl.uint64)) >> 32).to(tl.int64)
    turn = 1
    while turn < fan_out:
        choice = tl.sum(tl.where(pick == turn, choices, 0), 1)
        is_taken = tl.max(((choices == choice[:, None]) & (pick < turn)).to(tl.int32), 1) > 0
        choices = tl.where((pick == turn) & is_taken[:, None], tops, choices)
        turn += 1
    is_slot = is_item[:, None] & (pick < fan_out)
    is_drawn = is_slot & (pick < degrees)
    drawn = tl.load(indices + start[:, None] + tl.where(degrees > fan_out, choices, pick), is_drawn)
    offset = tl.load(out_indptr + items, is_item, 0)
    spare = tl.load(out_indptr + count) + items * fan_out - offset - degree
    places = tl.where(is_drawn, offset[:, None], spare[:, None]) + pick
    tl.store(out + places, tl.where(is_drawn, drawn, row[:, None].to(drawn.dtype)), is_slot)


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
    """Write each id's row, and list the ids that had none. See `relabelling.Resident`."""
    items = span(0, ITEMS)
    is_item = items < count
    node = tl.load(ordered + items, is_item, 0)
    number = tl.load(new_so_far + items, is_item, 0)
    before = tl.load(new_so_far + items - 1, is_item & (items > 0), 0)
    tl.store(missing + before, node, is_item & (number > before))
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
