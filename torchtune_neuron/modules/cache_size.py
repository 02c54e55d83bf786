"""The memory that generation takes, from sizes alone."""

from typing import NamedTuple

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.layer_specs import ConvSpec, DeltaSpec

_FP32, _LOGIT_COPIES, _SCORE_COPIES = 4, 4, 3


class CacheShape(NamedTuple):
    """A group is a prompt with its completions, each of which has a row. The last three fields count tokens."""

    groups: int
    size: int  # rows in a group
    common: int  # that all prompts start with
    prompt: int  # past the common part
    own: int  # of a row, past its prompt

    @property
    def rows(self) -> int:
        return self.groups * self.size

    def bytes(self, model: Architecture, itemsize: int) -> int:
        each = group_bytes(model, itemsize, self.size, self.common, self.prompt, self.own)
        return self.common * bytes_per_token(model, itemsize) + self.groups * each


def bytes_per_token(model: Architecture, itemsize: int) -> int:
    return sum(2 * each.num_kv_heads * each.head_dim * itemsize for each in model.attentions if each.kv_source is None)


def group_bytes(model: Architecture, itemsize: int, size: int, common: int, prompt: int, own: int) -> int:
    """What one prompt and its `size` completions take. The lengths are those of the cache's three parts."""
    row = _LOGIT_COPIES * _FP32 * model.vocab_size + _SCORE_COPIES * itemsize * model.num_heads * (
        common + prompt + own
    )
    for mixer in (layer.mixer for layer in model.layers):
        if isinstance(mixer, DeltaSpec):
            row += _FP32 * mixer.value_heads * mixer.key_dim * mixer.value_dim + itemsize * mixer.taps * mixer.channels
        elif isinstance(mixer, ConvSpec):
            row += itemsize * mixer.taps * model.hidden_size
    return bytes_per_token(model, itemsize) * (prompt + size * own) + size * row
