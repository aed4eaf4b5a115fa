"""Layers whose messages depend on their edge's relation, weight and features.

A layer sums the input rows of each *group*, which is one output node's edges of one relation. It
multiplies each sum by its relation's matrix, and adds the products of each output node.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from hpctrain.graph.ops.interface import NEGATIVE_SLOPE, Block, Ops
from hpctrain.graph.ops.relabelling import stable_order
from hpctrain.graph.ops.relation_products import add_products
from hpctrain.numerics import keyed
from hpctrain.numerics.indexing import added_at, run_starts, take
from hpctrain.workloads.neural import uniform


class Groups(NamedTuple):
    """A block's groups, sorted by relation.

    Each output node also has a group with one edge from itself. These come last. Their relation is
    the number of relations plus the number of the node's type.
    """

    indptr: torch.Tensor
    indices: torch.Tensor  # This is each edge's input row.
    order: torch.Tensor  # This is each edge's position in the block, followed by its own edges.
    dst: torch.Tensor  # This is each group's output node.
    firsts: torch.Tensor  # This is each relation's first group, followed by the number of groups.
    sizes: list[int]  # This is the number of groups that each relation has.
    edge_counts: list[int]

    @classmethod
    def of(cls, block: Block, own_relations: torch.Tensor, count: int) -> Groups:
        """`count` is the number of relations, including those of the nodes' own edges."""
        assert block.carried is not None
        edges, nodes, device = len(block.indices), len(own_relations), block.indices.device
        relations = block.carried[:, 0].to(torch.int32)
        is_first = torch.zeros(edges + 1, dtype=torch.bool, device=device)
        is_first[1:-1] = relations[1:] != relations[:-1]
        is_first.index_fill_(0, block.indptr, True)
        starts, own = torch.nonzero(is_first[:-1])[:, 0], torch.arange(nodes, device=device)
        counts = torch.searchsorted(starts, block.indptr).diff()
        dst = torch.repeat_interleave(counts, output_size=len(starts))
        relations = torch.cat([relations[starts], own_relations.to(relations)])
        starts, dst = torch.cat([starts, own + edges]), torch.cat([dst, own])
        ranking = stable_order(relations)
        lengths = functional.pad(starts, (0, 1), value=edges + nodes).diff()[ranking]
        indptr = functional.pad(lengths.cumsum(0), (1, 0))
        order = (starts[ranking] - indptr[:-1]).repeat_interleave(
            lengths, output_size=edges + nodes
        )
        order += torch.arange(edges + nodes, device=device)
        indices = torch.cat([block.indices, block.dst_index]).index_select(0, order)
        firsts = run_starts(relations[ranking], count)
        sizes, edge_counts = torch.stack([firsts, indptr[firsts]]).diff().tolist()
        return cls(indptr, indices, order, dst[ranking], firsts, sizes, edge_counts)

    def per_edge(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat each group's value for its edges."""
        return values.repeat_interleave(self.indptr.diff(), 0, output_size=len(self.indices))

    def sorted(self, of_edges: torch.Tensor, of_nodes: torch.Tensor) -> torch.Tensor:
        """Return a value for each edge, given those of the block's edges and of the own edges."""
        return torch.cat([of_edges, of_nodes]).index_select(0, self.order)


class Term(NamedTuple):
    """Some groups, each with one or more rows to multiply by a matrix of its relation."""

    dst: torch.Tensor
    sizes: list[int]
    operands: list[torch.Tensor]  # These are rows and their matrices, in turn.


class TypedTables(NamedTuple):
    """A layer's inputs as a table for each node type, whose rows have not been projected yet.

    A projection is linear, so it is applied to the relations' matrices instead of to the rows.
    """

    tables: list[torch.Tensor]  # An edge's index is a row of its source type's table.
    projections: list[torch.Tensor | None]  # The last row of each is its bias.
    sources: list[int]  # This is each relation's source type.

    def terms(
        self, ops: Ops, groups: Groups, weights: torch.Tensor, matrices: torch.Tensor
    ) -> Iterator[Term]:
        """Yield a term for each table. Types may share a table."""
        sources = [*self.sources, *range(len(self.tables))]
        by_relation = [
            groups.dst.split(groups.sizes),
            groups.indptr.diff().split(groups.sizes),
            groups.indices.split(groups.edge_counts),
            weights.split(groups.edge_counts),
        ]
        for table in dict.fromkeys(self.tables):
            own = [r for r, source in enumerate(sources) if self.tables[source] is table]
            dst, lengths, indices, factors = (
                torch.cat([pieces[r] for r in own]) for pieces in by_relation
            )
            indptr = functional.pad(lengths.cumsum(0), (1, 0))
            operands = [ops.segment_sums(table, indptr, indices, factors), matrices[own]]
            projections = [p for r in own if (p := self.projections[sources[r]]) is not None]
            if projections:
                folded = torch.stack(projections) @ operands.pop()
                totals = ops.segment_sums(table.new_ones(1, 1), indptr, indices * 0, factors)
                operands += folded[:, :-1], totals, folded[:, -1:]
            yield Term(dst, [groups.sizes[r] for r in own], operands)


class Shape(NamedTuple):
    in_width: int
    out_width: int
    relations: int
    node_types: int
    edge_width: int  # This is the number of an edge's features.
    bases: int


class RelationalLayer(torch.nn.Module, abc.ABC):
    """The base of the layers. With bases, each relation's matrix is a mixture of shared ones.

    `roots` is the number of matrices and biases for a node's own row: one, or one for each type.
    """

    def __init__(self, shape: Shape, stream: np.uint64, bound: float, roots: int) -> None:
        super().__init__()
        self._shape, self._stream = shape, stream
        inputs, outputs, relations, _, edge_width, bases = shape
        self.weight = self._parameter("weight", bound, bases or relations, inputs, outputs)
        self.root = self._parameter("root", bound, roots, inputs, outputs) if roots else None
        self.bias = self._parameter("bias", 0, max(1, roots), outputs)
        self.mixture = self.edge_weight = None
        if bases:
            self.mixture = self._parameter("mixture", (3 / bases) ** 0.5, relations, bases)
        if edge_width:
            bound = (inputs + edge_width) ** -0.5
            self.edge_weight = self._parameter("edges", bound, relations, edge_width, outputs)

    def _parameter(self, name: str, bound: float, *shape: int) -> torch.nn.Parameter:
        values = uniform(keyed.key(int(self._stream), name), bound, int(np.prod(shape)), 1)
        return torch.nn.Parameter(values.reshape(shape))

    def matrices(self) -> torch.Tensor:
        """Return the matrix of each relation, and then that of each type's own rows."""
        weight, root = self.weight, self.weight if self.root is None else self.root
        if self.mixture is not None:
            weight = torch.tensordot(self.mixture, weight, 1)
        return torch.cat([weight, root.expand(self._shape.node_types, -1, -1)])

    @abc.abstractmethod
    def coefficients(
        self, ops: Ops, table: Any, block: Block, groups: Groups, matrices: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return, for each head, the factor of each of the groups' edges, without its weight."""

    def forward(
        self,
        ops: Ops,
        table: torch.Tensor | TypedTables,
        block: Block,
        types: torch.Tensor,
        in_bfloat16: bool,
    ) -> torch.Tensor:
        """Return the outputs before their activation. `types` has each output node's type."""
        assert block.carried is not None
        shape, matrices, carried = self._shape, self.matrices(), block.carried.to(self.bias.dtype)
        groups = Groups.of(block, types + shape.relations, len(matrices))
        weights = groups.sorted(carried[:, 1], carried.new_ones(len(types)))
        heads = self.coefficients(ops, table, block, groups, matrices)
        features, outputs = functional.pad(carried[:, 2:], (0, 0, 0, len(types))), []
        for head, factors in enumerate(heads):
            factors, columns = factors * weights, matrices.chunk(len(heads), 2)[head]
            if isinstance(table, TypedTables):
                terms = list(table.terms(ops, groups, factors, columns))
            else:
                rows = ops.segment_sums(table, groups.indptr, groups.indices, factors)
                terms = [Term(groups.dst, groups.sizes, [rows, columns])]
            if self.edge_weight is not None:
                rows = ops.segment_sums(features, groups.indptr, groups.order, factors)
                columns = functional.pad(self.edge_weight, (0, 0, 0, 0, 0, shape.node_types))
                operands = [rows, columns.chunk(len(heads), 2)[head]]
                terms.append(Term(groups.dst, groups.sizes, operands))
            bias = self.bias.chunk(len(heads), 1)[head]
            out = take(bias, types if len(bias) > 1 else types * 0)
            for dst, sizes, operands in terms:
                operands = [one.bfloat16() for one in operands] if in_bfloat16 else operands
                out = add_products(out, dst, sizes, operands)
            outputs.append(out)
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0]


class MeanLayer(RelationalLayer):
    """The mean of each relation's messages. It is R-GCN with one root, and GraphSAGE with more."""

    def __init__(self, shape: Shape, stream: np.uint64, roots: int) -> None:
        super().__init__(shape, stream, shape.in_width**-0.5, roots)

    def coefficients(
        self, ops: Ops, table: Any, block: Block, groups: Groups, matrices: torch.Tensor
    ) -> list[torch.Tensor]:
        return [groups.per_edge(groups.indptr.diff().to(matrices.dtype).reciprocal_())]


class WeightedGcnLayer(RelationalLayer):
    """GCN on one relation, normalised by the weighted in-degrees. A node's own edge weighs 1."""

    def __init__(self, shape: Shape, stream: np.uint64) -> None:
        super().__init__(shape, stream, (6 / (shape.in_width + shape.out_width)) ** 0.5, 0)

    def coefficients(
        self, ops: Ops, table: torch.Tensor, block: Block, groups: Groups, matrices: torch.Tensor
    ) -> list[torch.Tensor]:
        assert block.dst_degrees is not None and block.weighted_degrees is not None
        roots, sampled = (block.weighted_degrees.to(table.dtype) + 1).rsqrt(), block.indptr.diff()
        dst, src = roots.split([len(sampled), len(block.indices)])
        scales = dst * block.dst_degrees / sampled.clamp(min=1)
        return [groups.sorted(src * scales.repeat_interleave(sampled), dst * dst)]


class AttentionLayer(RelationalLayer):
    """Attention over the edges of all relations (Busbridge et al.), plus the node's own row."""

    def __init__(self, shape: Shape, stream: np.uint64, heads: int) -> None:
        super().__init__(shape, stream, (6 / (shape.in_width + shape.out_width)) ** 0.5, 1)
        # The first matrix is for the edges' sources, and the second for their destinations.
        bound = (6 / (shape.out_width + heads)) ** 0.5
        self.attention = self._parameter("attention", bound, 2, heads, shape.out_width)

    def coefficients(
        self, ops: Ops, table: torch.Tensor, block: Block, groups: Groups, matrices: torch.Tensor
    ) -> list[torch.Tensor]:
        count, edges, nodes = self._shape.relations, len(block.indices), len(block.dst_index)
        # A score is linear in the input rows, so it needs only a vector for each relation and head.
        vectors = torch.einsum("rio,sho->shri", matrices[:count], self.attention)
        first_groups = groups.firsts[: count + 1]
        lengths, dst = groups.indptr[: len(groups.dst) - nodes + 1].diff(), groups.dst
        dst, scores = dst[: len(lengths)], []
        ends = groups.indptr[first_groups], groups.indices[:edges]
        edge_groups = torch.repeat_interleave(lengths, output_size=edges)
        for of_src, of_dst in zip(*vectors, strict=True):
            own = ops.segment_dots(table, first_groups, block.dst_index[dst], of_dst)
            spread = take(own, edge_groups)
            scores.append(ops.segment_dots(table, *ends, of_src) + spread)
        edge_dst, heads = dst.index_select(0, edge_groups), []
        for score in (functional.leaky_relu(head, NEGATIVE_SLOPE) for head in scores):
            lowest = score.new_full((nodes,), -torch.inf)
            highest = lowest.scatter_reduce(0, edge_dst, score.detach(), "amax")
            terms = (score - highest.index_select(0, edge_dst)).exp()
            totals = added_at(terms.new_zeros(nodes), edge_dst, terms)
            heads.append(torch.cat([terms / take(totals, edge_dst), terms.new_ones(nodes)]))
        return heads
