"""Finds tokens whose embeddings were never trained, such as the chat markers of a base model."""

from collections.abc import Sequence

import torch

from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.models.names import EMBEDDING, HEAD
from torchtune_neuron.tokenizers import Tokenizer

_NEAR_ZERO = 1e-3  # relative to the norm of an ordinary embedding
_ALIKE = 0.999  # cosine similarity. Tokens that are never targets all get the same gradient, and end up alike.
# The same, for an input embedding that is not also an output. Finetuning may barely move one that started as a copy.
_EQUAL = 0.99999
_MOST_COMPARED = 1024


def untrained_tokens(base: ModelSource, tokenizer: Tokenizer, used: Sequence[int]) -> list[int]:
    """Returns the special and added tokens in `used` whose embedding is new, near zero or almost equal to another."""
    size = base.original_vocab_size
    found = {token for token in used if token >= size or token in tokenizer.new_tokens.values()}
    candidates = [token for token in used if token not in found][:_MOST_COMPARED]
    if base.stored is None or not candidates:
        return sorted(found)
    peers = {token for token in tokenizer.whole_tokens.values() if token < size}
    peers.update(range(tokenizer.vocab_size, size))  # ids that only pad the embedding matrix
    compared = [*candidates, *sorted(peers - set(candidates))[:_MOST_COMPARED]]
    limits = {EMBEDDING: _EQUAL, HEAD: _ALIKE} if HEAD in base.stored.shapes else {EMBEDDING: _ALIKE}
    for name, limit in limits.items():
        matrix = base.stored.read(name)
        ordinary_norm = matrix[:: max(1, size // 256)].float().norm(dim=1).median()
        vectors = matrix[compared].float()
        unit = torch.nn.functional.normalize(vectors, dim=1)
        similarity = (unit[: len(candidates)] @ unit.T).fill_diagonal_(0).amax(1)
        suspect = (vectors[: len(candidates)].norm(dim=1) < _NEAR_ZERO * ordinary_norm) | (similarity > limit)
        found.update(token for token, is_suspect in zip(candidates, suspect.tolist(), strict=True) if is_suspect)
    return sorted(found)
