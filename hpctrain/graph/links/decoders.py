"""Decoders, which turn the outputs of two nodes into the score of a link between them."""

from __future__ import annotations

import numpy as np
import torch

from hpctrain.numerics import keyed
from hpctrain.numerics.indexing import take
from hpctrain.workloads.neural import uniform


class Decoder(torch.nn.Module):
    """The dot product, and the base of the other decoders.

    A decoder computes in the type of its arguments. Swapping the two nodes gives the same score.
    If it tells several relations apart, the left rows must have passed through `related`.
    """

    cost = 1  # The work for a pair, as a multiple of the dot product's.

    def __init__(self) -> None:
        super().__init__()
        self.relations: torch.nn.Parameter | None = None

    def related(self, rows: torch.Tensor, relations: np.ndarray) -> torch.Tensor:
        """Multiply each row by the learnt weights of its relation, if there are any."""
        if self.relations is None:
            return rows
        numbers = torch.from_numpy(relations.astype(np.int64).ravel()).to(self.relations.device)
        return rows * take(self.relations, numbers).to(rows).view(rows.shape)

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Score all pairs. The shapes (..., m, width) and (..., n, width) give (..., m, n)."""
        return left @ right.mT

    def pairs(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Score each row of `left` with the same row of `right`."""
        return (left * right).sum(-1)

    def as_state(self) -> dict[str, torch.nn.Module]:
        """Return its entry in a run's state. It has none if it has no weights."""
        return {"decoder": self} if self.state_dict() else {}


class DistMult(Decoder):
    """The dot product with a learnt weight for each dimension."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width, dtype=torch.float64))

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return super().forward(left * self.weight.to(left), right)

    def pairs(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return super().pairs(left * self.weight.to(left), right)


class Mlp(Decoder):
    """One hidden ReLU layer on the elementwise product of the two rows, as in OGB's examples."""

    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        self.cost = width
        values = uniform(keyed.key(seed, "decoder"), width**-0.5, width + 2, width)
        self.weight = torch.nn.Parameter(values[:-2].clone())
        self.bias = torch.nn.Parameter(values[-2].clone())
        self.output = torch.nn.Parameter(values[-1].clone())

    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return self.pairs(left.unsqueeze(-2), right.unsqueeze(-3))

    def pairs(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        hidden = torch.nn.functional.linear(left * right, self.weight.to(left), self.bias.to(left))
        return hidden.relu_() @ self.output.to(left)


def make_decoder(name: str, width: int, seed: int, relations: int = 1) -> Decoder:
    if relations == 1 and name == "distmult":
        return DistMult(width)
    decoder = Mlp(width, seed) if name == "mlp" else Decoder()
    if relations > 1 and name != "dot":
        values = uniform(keyed.key(seed, "relations"), 1.0, relations, width)
        decoder.relations = torch.nn.Parameter(values)
    return decoder
