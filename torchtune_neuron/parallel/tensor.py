"""Tensor parallelism as in Megatron, with the residual stream sharded along the sequence between the linear layers.

Modules compute on their local shards of the weights, and hooks add the collectives around them.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchtune_neuron.modules import Linear, TransformerDecoder
from torchtune_neuron.modules.target_logits import Vocabulary
from torchtune_neuron.parallel.collectives import Gather, Group, ScatterSum
from torchtune_neuron.parallel.placement import replace_parameter

_SEQUENCE = 1
_ROW_PARALLEL = ("o_proj", "down_proj")


def arrange_for_shards(model: TransformerDecoder, degree: int) -> None:
    """Pads the embeddings to a multiple of `degree`, and orders fused layers so that each shard has every part."""
    for embedding in model.embeddings():
        padded = embedding.weight.new_empty(-(-embedding.vocab_size // degree) * degree, embedding.weight.shape[1])
        embedding.weight, embedding.padding = (
            nn.Parameter(padded, embedding.weight.requires_grad),
            len(padded) - embedding.vocab_size,
        )
    for _, layer in _linear_layers(model):
        layer.groups = degree
    model.selects_early = False


def sharded_dims(model: TransformerDecoder, degree: int) -> dict[nn.Parameter, int]:
    """Returns the dimension along which each parameter is sharded. Parameters that are not listed are replicated."""
    dims = {embedding.weight: 0 for embedding in model.embeddings()}
    for name, layer in _linear_layers(model):
        if is_replicated(name, model, degree):
            continue
        for path, parameter in layer.named_parameters():
            kind = path.rpartition(".")[2]
            if name in _ROW_PARALLEL and kind in (*layer.stored_names, "a"):
                dims[parameter] = 1
            elif name not in _ROW_PARALLEL and kind != "a":
                dims[parameter] = 0
    return dims


def apply_tensor_parallel(
    model: TransformerDecoder, group: Group, hold: Callable[[str, Tensor, int | None], Tensor]
) -> None:
    """Shards the model's weights over `group`, and adds the collectives.

    `hold` gets each parameter's name, this rank's shard and the sharded dimension, and returns the tensor to store.
    """
    degree, rank, architecture = group.size, group.rank, model.architecture
    dims = sharded_dims(model, degree)
    for embedding in model.embeddings():
        rows = len(embedding.weight) // degree
        embedding.tokens = range(min(rank * rows, embedding.vocab_size), min((rank + 1) * rows, embedding.vocab_size))
    model.vocabulary = _VocabularyShard(group, model.embedding.tokens, architecture.vocab_size)

    for name, parameter in list(model.named_parameters()):
        dim = dims.get(parameter)
        own = parameter.detach() if dim is None else parameter.detach().chunk(degree, dim)[rank].contiguous()
        replace_parameter(model, name, hold(name, own, dim))

    for name, layer in _linear_layers(model):
        if name in _ROW_PARALLEL:
            layer.bias_share = 1 / degree
            for adapter in layer.adapters.values():
                adapter.sum_over_shards = group.all_reduce  # type: ignore[assignment]
        elif is_replicated(name, model, degree):
            # Neighbouring ranks use the same key/value head, so no query head has to move.
            head = rank * architecture.num_kv_heads // degree
            layer.rows = slice(head * architecture.head_dim, (head + 1) * architecture.head_dim)

    def gather_input(module: nn.Module, arguments: tuple) -> tuple:
        return Gather.apply(arguments[0], group, _SEQUENCE), *arguments[1:]

    def scatter_output(module: nn.Module, arguments: tuple, output: Tensor) -> Tensor:
        return ScatterSum.apply(output, group, _SEQUENCE)

    model.embedding.register_forward_hook(scatter_output)
    for half in (getattr(block, name) for block in model.layers for name in ("mixer", "mlp")):
        half.register_forward_pre_hook(gather_input)
        half.register_forward_hook(scatter_output)
    model.norm.register_forward_hook(lambda module, arguments, output: Gather.apply(output, group, _SEQUENCE))


def _linear_layers(model: TransformerDecoder) -> Iterator[tuple[str, Linear]]:
    for path, module in model.layers.named_modules():
        if isinstance(module, Linear):
            yield path.rpartition(".")[2], module


def is_replicated(name: str, model: TransformerDecoder, degree: int) -> bool:
    """Whether every rank has all of the linear layer `name`. That happens with more ranks than key/value heads."""
    return name in ("k_proj", "v_proj") and degree > model.architecture.num_kv_heads


class _VocabularyShard(Vocabulary):
    def __init__(self, group: Group, tokens: range, size: int) -> None:
        self._group, self._tokens, self._size = group, tokens, size

    def log_prob_and_grad(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the same as `Vocabulary`, from shards of the logits.

        Ranks exchange two numbers for each target, and never their logits.
        """
        logits, index = logits.float(), tokens[:, None] - self._tokens.start
        is_held = ((index >= 0) & (index < len(self._tokens))).float()
        index = index.clamp(0, len(self._tokens) - 1)
        own = torch.cat([logits.logsumexp(1, keepdim=True), logits.gather(1, index) * is_held], 1)
        log_sums, picked = self._group.all_gather(own[None], 0).unbind(2)  # each [ranks, targets]
        log_sum = log_sums.logsumexp(0)
        return picked.sum(0) - log_sum, (logits - log_sum[:, None]).exp_().scatter_add_(1, index, -is_held)

    def gather(self, logits: Tensor) -> Tensor:
        padded = nn.functional.pad(logits, (0, -(-self._size // self._group.size) - logits.shape[-1]))
        return self._group.all_gather(padded, -1)[..., : self._size]

    def own(self, logits: Tensor) -> Tensor:
        return logits[..., self._tokens.start : self._tokens.stop]
