"""The output head's softmax, loss and gradient as one compiled kernel, which reads logits and writes their gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.modules.target_logits import Vocabulary
from torchtune_neuron.utils.compiling import vary


class CompiledVocabulary(Vocabulary):
    def __init__(self, compile: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._program = compile(Vocabulary.cross_entropy)

    def cross_entropy(self, logits: Tensor, tokens: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
        return self._program(self, vary(logits, 0), vary(tokens.clone(), 0), cap)  # a slice would cause a recompile

    def log_prob_and_grad(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the same as the parent class, but without a scatter, which the compiler would not fuse."""
        log_probs = logits.float().log_softmax(-1)
        is_target = torch.arange(logits.shape[1], device=logits.device) == tokens[:, None]
        return torch.where(is_target, log_probs, 0).sum(1), log_probs.exp() - is_target.float()
