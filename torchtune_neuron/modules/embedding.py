"""A matrix with one row for each token: the input embedding, or an untied output head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.formats.grids import Rounding
from torchtune_neuron.modules.linear import local, random_matrix
from torchtune_neuron.modules.weight_specs import Renamed, WeightSpec


class Embedding(nn.Module):
    rounding: Rounding | None = None  # set by quantization-aware training
    kept_matrix: Tensor | None = None  # see `rounded_once`

    def __init__(self, vocab_size: int, hidden_size: int, std: float = 0.02) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.weight = random_matrix(vocab_size, hidden_size, std)
        self.tokens = range(vocab_size)  # the tokens in this process's shard
        self.padding = 0  # extra rows after the last token, so that all shards have the same size
        self.trained_tokens: Sequence[int] = ()
        self.trained_rows: nn.Parameter | None = None
        self._held: dict[tuple[range, torch.device], Tensor] = {}  # kept, as a CUDA graph cannot copy from the host
        self.adapters = nn.ModuleDict()  # only an output head has an adapter

    def forward(self, ids: Tensor) -> Tensor:
        """Looks up the tokens' embeddings. Tokens in another process's shard get zeros."""
        rows = self._rows(ids)
        return self.rounding.apply(rows).to(rows.dtype) if self.rounding else rows

    def matrix(self) -> Tensor:
        """Returns this process's shard of the matrix, with any adapter and any trained rows merged in."""
        return self.rounded_matrix() if self.rounding else self._merged_matrix()

    def rounded_matrix(self) -> Tensor:
        assert self.rounding is not None
        return self.rounding.apply(self._merged_matrix()) if self.kept_matrix is None else self.kept_matrix

    def _rows(self, ids: Tensor) -> Tensor:
        weight = local(self.weight)
        if len(self.tokens) == self.vocab_size:
            rows = nn.functional.embedding(ids, weight)
        else:
            index = ids - self.tokens.start
            is_held = (index >= 0) & (index < len(self.tokens))
            rows = nn.functional.embedding(index * is_held, weight) * is_held[..., None]
        if self.trained_rows is None:
            return rows
        tokens, trained = self._held_trained_rows()
        chosen = (ids[..., None] == tokens).to(rows.dtype)  # [b, n, trained tokens]
        return rows * (1 - chosen.sum(-1, keepdim=True)) + chosen @ trained.to(rows.dtype)

    def _merged_matrix(self) -> Tensor:
        weight = local(self.weight)
        if len(weight) > len(self.tokens):
            weight = weight[: len(self.tokens)]
        for adapter in self.adapters.values():
            weight = adapter.added_to(weight, slice(self.tokens.start, self.tokens.stop))  # type: ignore[operator]
        if self.trained_rows is None:
            return weight
        tokens, trained = self._held_trained_rows()
        return weight.index_put((tokens - self.tokens.start,), trained.to(weight.dtype))

    def train_rows(self, tokens: Sequence[int]) -> None:
        """Adds trainable rows that override these tokens' rows in the frozen matrix. They must then be loaded."""
        self.trained_tokens, self._held = tokens, {}
        self.trained_rows = nn.Parameter(torch.empty(len(tokens), self.weight.shape[1]))

    def weight_specs(self) -> dict[str, WeightSpec]:
        return {"weight": Renamed(".weight", padding=self.padding)}

    def _held_trained_rows(self) -> tuple[Tensor, Tensor]:
        assert self.trained_rows is not None
        rows = local(self.trained_rows)
        if (self.tokens, rows.device) not in self._held:
            held = [(token, index) for index, token in enumerate(self.trained_tokens) if token in self.tokens]
            self._held[self.tokens, rows.device] = torch.tensor(held, dtype=torch.long).view(-1, 2).to(rows.device)
        tokens, indices = self._held[self.tokens, rows.device].unbind(1)
        return tokens, rows.index_select(0, indices)
