"""The logits at a forest's targets. They are computed a chunk at a time, so they are never all in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchtune_neuron.forest import Targets
from torchtune_neuron.utils.allocator import return_freed_memory
from torchtune_neuron.utils.errors import UserError

# fp16 cannot represent numbers below 6e-8, and the gradient with respect to a well-predicted token's logits is that
# small. The loss scale is not known yet, so the gradient is multiplied by this gain before it is rounded, and the
# matmuls that use it accumulate in fp32.
_FP16_GAIN = 2.0**14
_LARGE_CHUNK_BYTES = 1 << 22


class Vocabulary:
    """The shard of the vocabulary whose logits this process computes: all of it, except under tensor parallelism."""

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return hidden @ weight.T

    def cross_entropy(self, logits: Tensor, tokens: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
        """Returns each token's loss, and its gradient with respect to the uncapped logits.

        The gradient has the logits' dtype. `logits` may be overwritten.
        """
        capped = soft_cap(logits, cap)
        through_cap = _cap_derivative(capped, cap) if cap else None
        log_probs, grad_logits = self.log_prob_and_grad(capped, tokens)
        grad_logits = grad_logits if through_cap is None else grad_logits.mul_(through_cap)
        grad_logits = grad_logits.mul_(_FP16_GAIN) if logits.dtype == torch.float16 else grad_logits
        return -log_probs, grad_logits.to(logits.dtype)

    def log_prob_and_grad(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's log-probability, and its negative's gradient with respect to the logits, in fp32."""
        probs, index = torch.softmax(logits, -1, dtype=torch.float32), tokens[:, None]
        # Computed relative to the most likely token, because the target's own probability may underflow fp32.
        picked = logits.gather(1, index).float() - logits.amax(1, True).float() + probs.amax(1, True).log()
        return picked[:, 0], probs.scatter_(1, index, picked.expm1())

    def gather(self, logits: Tensor) -> Tensor:
        return logits

    def own(self, logits: Tensor) -> Tensor:
        return logits


class Chunk(NamedTuple):
    """Some of a forest's targets."""

    logits: Tensor  # [targets, vocab] in fp32
    tokens: Tensor  # [targets]
    place: slice  # their columns in `forest.targets`


Sums = Tensor | dict[str, Tensor]
# Takes a chunk's logits, tokens and place. Returns the values, their gradient with respect to the logits, and the gain
# that the gradient was multiplied by in fp16.
_Score = Callable[[Tensor, Tensor, slice], tuple[Any, Tensor | None, Tensor | float]]


@dataclass(frozen=True, eq=False)
class TargetLogits:
    hidden: Tensor  # [b, m, hidden]
    head: Tensor  # the output head's weight, [vocab, hidden]
    targets: Targets
    cap: float | None
    vocabulary: Vocabulary
    chunk_size: int  # targets in each row

    def log_probs(self) -> Tensor:
        """Returns each target's log-probability, [b, m]. Any differentiable function may be applied to the result."""
        return self._log_probs()

    def at_temperature(self, temperature: float) -> "TargetLogits":
        """Returns these logits divided by a temperature."""
        if temperature == 1:
            return self
        return replace(self, hidden=self.hidden / temperature, cap=self.cap and self.cap / temperature)

    def scores(self) -> Tensor:
        """Returns a reward model's score at each target, [b, m]."""
        return (self.hidden.float() * self.head[0].float()).sum(-1)

    def token_loss(self) -> Tensor:
        """Returns the weighted sum of the targets' negative log-probabilities.

        This needs one matmul with the output head fewer than summing `log_probs()` does.
        """
        return self._token_loss()

    def sum(self, per_target: Callable[[Chunk], Any]) -> Sums:
        """Returns the weighted sum over all targets of `per_target`, which computes a value for each target of a chunk.

        If `per_target` returns a dict, each entry is summed, and only "loss" has a gradient.
        """
        differentiate = torch.is_grad_enabled()

        def score(logits: Tensor, tokens: Tensor, place: slice) -> tuple[Any, Tensor | None, Tensor | float]:
            if logits.is_cpu and logits.nbytes >= _LARGE_CHUNK_BYTES:
                # glibc seldom fits an aligned tensor into the hole that an equal one left, so each chunk's temporaries
                # would take new pages.
                return_freed_memory()
            capped = soft_cap(logits, self.cap)
            whole = self.vocabulary.gather(capped).float().requires_grad_(differentiate)
            with torch.set_grad_enabled(differentiate):
                values = per_target(Chunk(whole, tokens, place))
                total = (values["loss"] if isinstance(values, dict) else values).sum()
            if not differentiate:
                return values, None, 1.0
            if _has_other_leaves(total, whole):
                raise _OtherLeaves
            grad_logits = self.vocabulary.own(torch.autograd.grad(total, whole)[0])
            values = _detached(values)  # their graph refers to the logits, and would keep every chunk's in memory
            grad_logits = grad_logits * _cap_derivative(capped, self.cap) if self.cap else grad_logits
            if logits.dtype != torch.float16:
                return values, grad_logits.to(logits.dtype), 1.0
            gain = _FP16_GAIN / grad_logits.abs().amax().clamp(min=1)
            return values, (grad_logits * gain).half(), gain

        try:
            return self._sum(score)
        except _OtherLeaves:
            return self._sum_by_autograd(per_target)

    @torch.no_grad()
    def at(self, place: slice) -> Tensor:
        """Returns the logits of a chunk without a gradient, such as a teacher's logits in distillation."""
        logits = self.vocabulary.logits(self.hidden[:, place].flatten(0, 1), self.head)
        return self.vocabulary.gather(soft_cap(logits, self.cap)).float()

    # Subclasses override these two, since recipes pass the public ones unbound, as `TargetLogits.token_loss`.
    def _log_probs(self) -> Tensor:
        losses, grad_hidden, _ = self._sweep(self._cross_entropy, self._needs(self.hidden), None)
        return -_EachTarget.apply(self._joined(losses), self.hidden, self.head, grad_hidden, self)

    def _token_loss(self) -> Tensor:
        return self._sum(self._cross_entropy)  # type: ignore[return-value]

    def _sum_by_autograd(self, per_target: Callable[[Chunk], Any]) -> Sums:
        """Implements `sum` for a function that uses trainable tensors of its own. Backward recomputes each chunk."""
        if type(self.vocabulary).gather is not Vocabulary.gather:
            raise UserError(
                "The per_target function uses a trainable tensor, which tensor parallelism does not support. "
                "Set parallel.tensor=1."
            )

        def values_at(place: slice) -> Any:
            logits = soft_cap(self.hidden[:, place].flatten(0, 1) @ self.head.T, self.cap).float()
            return per_target(Chunk(logits, self.targets.token[:, place].flatten(), place))

        places = (slice(start, start + self.chunk_size) for start in range(0, self.hidden.shape[1], self.chunk_size))
        values = [checkpoint(values_at, place, use_reentrant=False) for place in places]
        named = [value if isinstance(value, dict) else {"loss": value} for value in values]
        sums = {name: (self._joined([chunk[name] for chunk in named]) * self.targets.weight).sum() for name in named[0]}
        return sums if isinstance(values[0], dict) else sums["loss"]

    def _sum(self, score: _Score) -> Sums:
        weights = self.targets.weight
        values, *gradients = self._sweep(score, self._needs(self.hidden), weights if self._needs(self.head) else None)
        named = [value if isinstance(value, dict) else {"loss": value} for value in values]
        sums = {name: (self._joined([chunk[name] for chunk in named]) * weights).sum() for name in named[0]}
        sums["loss"] = _Summed.apply(sums["loss"], self.hidden, self.head, weights, gradients)
        return sums if isinstance(values[0], dict) else sums["loss"]

    @torch.no_grad()
    def _sweep(
        self, score: _Score, by_hidden: bool, weights: Tensor | None
    ) -> tuple[list[Any], Tensor | None, Tensor | None]:
        """Runs `score` on each chunk.

        Returns the chunks' values, their gradients with respect to the hidden states (if `by_hidden`), and the gradient
        of their weighted sum with respect to the head's weight (if `weights` is given).
        """
        values, grad_hidden, grad_head = [], [], None
        for start in range(0, self.hidden.shape[1], self.chunk_size):
            place = slice(start, start + self.chunk_size)
            rows = self.hidden[:, place].flatten(0, 1)
            tokens = self.targets.token[:, place].flatten()
            value, grad_logits, gain = score(self.vocabulary.logits(rows, self.head), tokens, place)
            values.append(value)
            if grad_logits is not None and by_hidden:
                grad_hidden.append(_add_matmul(None, grad_logits, self.head, gain))
            if grad_logits is not None and weights is not None:
                weighted = rows * weights[:, place].reshape(-1, 1).to(rows.dtype)
                grad_head = _add_matmul(grad_head, grad_logits.T, weighted, gain)
            del grad_logits  # before the next chunk's logits exist
        return values, self._joined(grad_hidden) if by_hidden else None, grad_head

    def _cross_entropy(self, logits: Tensor, tokens: Tensor, place: slice) -> tuple[Tensor, Tensor, float]:
        return *self.vocabulary.cross_entropy(logits, tokens, self.cap), _FP16_GAIN

    def _joined(self, chunks: list[Tensor]) -> Tensor:
        return torch.cat([chunk.unflatten(0, (len(self.hidden), -1)) for chunk in chunks], 1)

    @staticmethod
    def _needs(tensor: Tensor) -> bool:
        return torch.is_grad_enabled() and tensor.requires_grad


class _OtherLeaves(Exception):
    """Raised when a `per_target` function depends on a trainable tensor other than the logits."""


def _detached(values: Sums) -> Sums:
    return {name: value.detach() for name, value in values.items()} if isinstance(values, dict) else values.detach()


def _has_other_leaves(value: Tensor, leaf: Tensor) -> bool:
    waiting, seen = [value.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", leaf) is not leaf:
                return True
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return False


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(scores.float() / cap) * cap if cap else scores


def _cap_derivative(capped: Tensor, cap: float) -> Tensor:
    return 1 - (capped.detach() / cap).square_()


def _add_matmul(total: Tensor | None, a: Tensor, b: Tensor, gain: Tensor | float) -> Tensor:
    """Computes `total + a @ b` in place. With fp16 operands, the matmul is in fp32 and is divided by `gain`."""
    if a.dtype != torch.float16:
        return a @ b if total is None else total.addmm_(a, b)
    result = (a.float() @ b.float() if a.is_cpu else torch.mm(a, b, out_dtype=torch.float32)).div_(gain)
    return result if total is None else total.add_(result)


class _Summed(torch.autograd.Function):
    """Hands autograd the gradients that were computed along with a sum."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, hidden: Tensor, head: Tensor, weights: Tensor, gradients: list[Tensor | None]
    ) -> Tensor:
        ctx.known = weights, *gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, grad_hidden, grad_head = ctx.known
        del ctx.known  # autograd would copy a gradient that is still referenced elsewhere
        if grad_hidden is not None:
            grad_hidden.mul_((weights * grad)[..., None])
        if grad_head is not None:
            grad_head.mul_(grad if grad.is_cpu else grad[None])  # a GPU would round a 0-d factor to bf16
        return None, grad_hidden, grad_head, None, None


class _EachTarget(torch.autograd.Function):
    """Hands autograd the gradient of each target's loss.

    The gradient with respect to a target's hidden state is already known, up to a factor. The gradient of the head's
    weight needs a second sweep over the chunks.
    """

    @staticmethod
    def forward(
        ctx: Any, losses: Tensor, hidden: Tensor, head: Tensor, grad_hidden: Tensor | None, logits: TargetLogits
    ) -> Tensor:
        ctx.known = grad_hidden, logits
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, logits = ctx.known
        del ctx.known
        grad_head = None
        if ctx.needs_input_grad[2] and logits.hidden.dtype == torch.float16:
            # `grad` includes the loss scale, and multiplying the hidden states by it would overflow fp16.
            size = grad.abs().amax().clamp(min=1)
            grad_head = logits._sweep(logits._cross_entropy, False, grad / size)[2].mul_(size)
        elif ctx.needs_input_grad[2]:
            grad_head = logits._sweep(logits._cross_entropy, False, grad)[2]
        return None, grad_hidden if grad_hidden is None else grad_hidden.mul_(grad[..., None]), grad_head, None, None
