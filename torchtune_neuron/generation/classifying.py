"""Gives each class label its probability as the whole answer to a prompt.

The labels hang under their prompt as one tree, and the prompts of a pass share their common prefix. Many labels branch
from one slot, so the output head runs once for each slot, and every target reads its token's logit from there.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.data.encoding.label_tokens import LabelTokens
from torchtune_neuron.forest import Sample, Targets, TokenSequence
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.forest.sample import shared_length
from torchtune_neuron.generation.answering import Prompt, require_known_tokens
from torchtune_neuron.generation.forests import host_forest, to_device
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.modules import TargetLogits
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils import transfers
from torchtune_neuron.utils.errors import UserError

_TOKENS_AT_ONCE = 1 << 22  # on the host, counted before sharing
# Each pass repeats the prefix that its prompts share, so a pass grows with that prefix, up to a limit.
_SLOTS_PER_SHARED_TOKEN, _LARGEST_PASS = 16, 4 * TOKENS_PER_PASS


def label_tokens(chat_format: ChatFormat, trained: Sequence[str], given: object, how_to_give: str) -> LabelTokens:
    """Returns the labels that were given, or else those of training."""
    if given is None and not trained:
        raise UserError(
            "This model has no recorded labels. Training records them if all its answers are short lines that recur. "
            f"Give them with {how_to_give}."
        )
    return LabelTokens(chat_format, trained if given is None else given)


def require_room(loaded: LoadedModel, prompt: Prompt, labels: LabelTokens) -> None:
    """Raises `UserError` unless every label can follow this prompt."""
    length, context = len(prompt.ids) + max(map(len, labels.after(prompt.ids))), loaded.model.architecture.max_seq_len
    if length > context:
        raise UserError(f"With the longest label, the prompt has {length:,} tokens, but this model takes {context:,}.")


@torch.no_grad()
def classify(
    loaded: LoadedModel, prompts: Iterable[Prompt], labels: LabelTokens, on_done: Callable[[int], object] = int
) -> np.ndarray:
    """Returns [prompts, labels]: the labels' probabilities, normalised over the labels.

    `on_done` gets the number of prompts that each pass has finished.
    """
    found = [np.zeros((0, len(labels.labels)))]
    for samples in _portions(loaded, prompts, labels):
        log_probs = np.zeros((len(samples), len(labels.labels)))
        for part in filter(None, cut_into_passes(samples, _pass_size(samples))):
            log_probs[[sample.index for sample in part]] = _log_probs(loaded, part).reshape(len(part), -1)
            on_done(len(part))
        found.append(torch.from_numpy(log_probs).softmax(1).numpy())
    return np.concatenate(found)


def ranked(labels: LabelTokens, probabilities: np.ndarray) -> dict[str, float]:
    """Returns one prompt's probabilities by label, with the likeliest first."""
    return dict(sorted(zip(labels.labels, probabilities.tolist(), strict=True), key=lambda pair: -pair[1]))


def _portions(loaded: LoadedModel, prompts: Iterable[Prompt], labels: LabelTokens) -> Iterator[list[Sample]]:
    samples: list[Sample] = []
    size = 0
    for prompt in prompts:
        require_room(loaded, prompt, labels)
        ids, answers = np.asarray(prompt.ids, np.int32), labels.after(prompt.ids)
        require_known_tokens(loaded, [ids, np.concatenate(answers)])
        weights = np.r_[np.zeros(len(ids), np.float32), np.ones(max(map(len, answers)), np.float32)]
        sequences = [
            TokenSequence(np.concatenate([ids, answer]), weights[: len(ids) + len(answer)], images=prompt.images)
            for answer in answers
        ]
        samples.append(Sample(sequences, len(samples)))
        if (size := size + len(weights) * len(answers)) >= _TOKENS_AT_ONCE:
            yield samples
            samples, size = [], 0
    if samples:
        yield samples


def _pass_size(samples: Sequence[Sample]) -> int:
    first = samples[0].sequences[0].keys
    shared = min(shared_length(first, sample.sequences[0].keys) for sample in samples)
    return min(max(TOKENS_PER_PASS, _SLOTS_PER_SHARED_TOKEN * shared), _LARGEST_PASS)


def _log_probs(loaded: LoadedModel, samples: Sequence[Sample]) -> np.ndarray:
    """Returns the log-probability of each sequence's answer, in the samples' order."""
    forest = host_forest(samples, loaded.backend)
    slot, token, _, sequence = (column[0].numpy() for column in forest.targets)
    order = np.argsort(slot, kind="stable")
    slots, row = np.unique(slot[order], return_inverse=True)
    distinct = torch.from_numpy(slots)[None]
    unused = torch.zeros_like(distinct)
    forest = replace(forest, targets=Targets(distinct, unused, torch.ones(distinct.shape), unused))
    values = loaded.model(to_device(forest, loaded.model, loaded.backend), partial(_pick, row, token[order]))
    return np.bincount(sequence[order], values.cpu().numpy())


def _pick(rows: np.ndarray, tokens: np.ndarray, logits: TargetLogits) -> Tensor:
    """Returns the log-probability of each of `tokens` at its row of `logits`. `rows` is sorted."""
    row, token = (transfers.to_device(torch.from_numpy(each), logits.hidden.device) for each in (rows, tokens))
    values = []
    for start in range(0, logits.hidden.shape[1], logits.chunk_size):
        chunk = logits.at(slice(start, start + logits.chunk_size))
        own = slice(*np.searchsorted(rows, [start, start + len(chunk)]).tolist())
        chunk -= chunk.amax(1, keepdim=True)
        picked = chunk[row[own] - start, token[own]]
        values.append(picked - chunk.exp_().sum(1).log_()[row[own] - start])
        del chunk  # before the next one exists
    return torch.cat(values)
