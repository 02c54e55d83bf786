"""Computes the memory that generation needs, from a model's sizes alone."""

from typing import NamedTuple

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.mixer import FP32, CacheBytes

_LOGIT_COPIES, _SCORE_COPIES = 4, 3


class CacheShape(NamedTuple):
    """The size of a batch's cache. A group is one prompt with its completions, and each completion has a cache row."""

    groups: int
    size: int  # rows in a group
    common: int  # tokens that all prompts start with
    prompt: int  # tokens of a prompt after the common prefix
    own: int  # tokens of a row after its prompt

    @property
    def rows(self) -> int:
        return self.groups * self.size

    def bytes(self, model: Architecture, itemsize: int) -> int:
        per_group = group_bytes(model, itemsize, self.size, self.common, self.prompt, self.own)
        return self.common * bytes_per_token(model, itemsize) + self.groups * per_group


def bytes_per_token(model: Architecture, itemsize: int) -> int:
    return sum(cache.per_token for cache in _layer_caches(model, itemsize))


def group_bytes(model: Architecture, itemsize: int, size: int, common: int, prompt: int, own: int) -> int:
    """Returns the memory for one prompt and its `size` completions. The lengths are as in `CacheShape`."""
    logits = _LOGIT_COPIES * FP32 * model.vocab_size
    scores = _SCORE_COPIES * itemsize * model.num_heads * (common + prompt + own)
    states = sum(cache.per_sequence for cache in _layer_caches(model, itemsize))
    return bytes_per_token(model, itemsize) * (prompt + size * own) + size * (logits + scores + states)


def _layer_caches(model: Architecture, itemsize: int) -> list[CacheBytes]:
    return [layer.mixer.cache_bytes(model.hidden_size, itemsize) for layer in model.layers if layer.mixer]
