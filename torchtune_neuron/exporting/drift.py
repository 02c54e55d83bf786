"""Measures how far quantization moves a model's predictions."""

from typing import NamedTuple

import numpy as np
import torch

from torchtune_neuron.backends import backend_for, host_backend
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.sample_rows import read_sample
from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation.answering import complete, encode_prompt, on_device
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.modules import TargetLogits
from torchtune_neuron.utils.console import log

_ANSWER_TOKENS, _MOST_PROMPTS, _TARGETS_AT_ONCE = 64, 16, 64
_SHARE_OF_MEMORY = 0.6  # that the weights may take
_GENERAL_PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "A train covers 180 km in 2.5 hours. How fast is it?",
    "Write a short email that moves a meeting to Friday.",
    "Translate into French: The library opens at nine.",
    "Give me three ideas for a cheap dinner.",
    "What caused the fall of the Roman Empire?",
    "Tell me a story about a lighthouse.",
)


class Drift(NamedTuple):
    kl: float  # from the unrounded model, in nats, as a mean over the tokens
    changed: float  # the share of the tokens at which the likeliest one differs
    tokens: int
    text: str  # what the tokens are


def report_drift(original: SavedModel, quantized: SavedModel) -> None:
    if drift := measure_drift(original, quantized):
        log.info(
            f"Quantization changed {drift.changed:.1%} of the top tokens, and the KL from the unrounded model is "
            f"{drift.kl:.4f}. This was measured on {drift.tokens:,} tokens of {drift.text}."
        )
    else:
        log.warning("The effect of quantization was not measured, because the model does not fit in memory here.")


@torch.no_grad()
def measure_drift(original: SavedModel, quantized: SavedModel) -> Drift | None:
    """Loads one model after the other, and keeps only the first one's output head. Returns None if they do not fit."""
    if not (dtype := _dtype_that_fits(original)):
        return None
    loaded = original.load("auto", dtype)
    sequences, text = _sequences(original, loaded)
    passes = list(cut_into_passes([Sample([each], index) for index, each in enumerate(sequences)], TOKENS_PER_PASS))
    expected = [_logits(loaded, samples) for samples in passes]
    del loaded
    loaded, sums = quantized.load("auto", dtype), torch.zeros(3, dtype=torch.float64)
    for samples, before in zip(passes, expected, strict=True):
        after, counts = _logits(loaded, samples), (before.targets.weight[0] > 0).float()
        for start in range(0, len(counts), _TARGETS_AT_ONCE):
            place = slice(start, start + _TARGETS_AT_ONCE)
            p, q = (logits.at(place).log_softmax(-1) for logits in (before, after))
            kl = (p.exp() * (p - q)).sum(-1)
            sums += (torch.stack([kl, p.argmax(-1) != q.argmax(-1), torch.ones_like(kl)]) @ counts[place]).cpu()
    kl_sum, changed, count = sums.tolist()
    return Drift(max(0.0, kl_sum / count), changed / count, round(count), text)


def _dtype_that_fits(model: SavedModel) -> str | None:
    """Prefers fp32, since bf16 alone moves a model about as far as 8-bit weights do."""
    backend = backend_for("auto")
    memory = (host_backend() if backend.is_static else backend).memory()
    room = _SHARE_OF_MEMORY * memory / model.base.architecture.parameters if memory else 4
    return next((dtype for dtype, size in (("fp32", 4), ("bf16", 2)) if size <= room), None)


def _logits(loaded: LoadedModel, samples: list[Sample]) -> TargetLogits:
    return loaded.model(on_device(loaded, samples), lambda logits: logits)


def _sequences(saved: SavedModel, loaded: LoadedModel) -> tuple[list[TokenSequence], str]:
    """Returns the sequences to measure on, and words that describe them."""
    stored, origin = read_sample(RunFolder(saved.files.folder.parent).sample_file) if saved.run else ([], "")
    if answered := [each for each in stored if len(each.targets)]:
        return answered, f"the run's {origin} rows"
    if stored:
        prompts, text = [each.tokens.tolist() for each in stored[:_MOST_PROMPTS]], f"the run's {origin} prompts"
    else:
        prompts = [encode_prompt(loaded, [{"role": "user", "content": each}]).ids for each in _GENERAL_PROMPTS]
        text = "general prompts"
    completions = complete(loaded, prompts, [_ANSWER_TOKENS] * len(prompts))
    sequences = []
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = np.r_[prompt, completion.tokens].astype(np.int32)
        sequences.append(TokenSequence(tokens, (np.arange(len(tokens)) >= len(prompt)).astype(np.float32)))
    return sequences, f"its own answers to {text}"
