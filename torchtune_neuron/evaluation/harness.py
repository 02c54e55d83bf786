"""Runs lm-eval's tasks. The choices of a question share its context, which is computed only once."""

from typing import Any

import lm_eval
import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation.answering import complete, on_device, text_of
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.generation.stop_strings import before_stop_string
from torchtune_neuron.modules import TargetLogits
from torchtune_neuron.utils.errors import UserError, suggest


class _Model(LM):
    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__()
        self._loaded, self._tokenizer = loaded, loaded.chat_format.tokenizer
        self._context = loaded.model.architecture.max_seq_len

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = []
        for context, continuation in (request.args for request in requests):
            # Trailing spaces in the context belong to the first token of the continuation.
            start = len(self._encode(context.rstrip()))
            pairs.append((self._encode(context + continuation, force_bos=not context.strip()), start))
        return self._scores(pairs)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        totals = []
        for request in requests:
            ids = self._encode(request.args[0], force_bos=True)
            windows = [(ids[start : start + self._context], 1) for start in range(0, len(ids) - 1, self._context - 1)]
            totals.append(sum(score for score, _ in self._scores(windows)))
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        prompts, limits, stops = [], [], []
        for context, options in (request.args for request in requests):
            limit, until = options.get("max_gen_toks", 256), options.get("until") or []
            prompts.append(self._encode(context)[limit - self._context :])
            limits.append(limit)
            stops.append([until] if isinstance(until, str) else until)
        completions = complete(self._loaded, prompts, limits, stop_strings=stops)
        texts = (text_of(self._loaded, completion.tokens, raw=True) for completion in completions)
        return [before_stop_string(text, own) for text, own in zip(texts, stops, strict=True)]

    def _encode(self, text: str, *, force_bos: bool = False) -> list[int]:
        """Tokenizes a text.

        With `force_bos`, a start token comes first even if the model adds none, so that all of `text` is predicted.
        """
        tokenizer = self._tokenizer
        first = tokenizer.named_id("bos_token" if "bos_token" in tokenizer.named_tokens else "eos_token") or 0
        ids = tokenizer.encode(text)
        return [first, *ids] if tokenizer.adds_bos or force_bos or not text else ids

    @torch.no_grad()
    def _scores(self, sequences: list[tuple[list[int], int]]) -> list[tuple[float, bool]]:
        """Scores each sequence from its start index: the summed log-probability, and whether greedy decoding agrees."""
        if not sequences:
            return []
        samples = []
        for index, (ids, start) in enumerate(sequences):
            is_target = np.arange(len(ids)) >= min(start, len(ids) - 1)
            sequence = TokenSequence(np.array(ids[-self._context :]), is_target[-self._context :])
            samples.append(Sample([sequence], index))
        scores = [(0.0, False)] * len(samples)
        for group in cut_into_passes(samples, TOKENS_PER_PASS):
            forest = on_device(self._loaded, group)
            log_probs, misses = (
                forest.sum_by_answer(values)[:, 0].tolist()
                for values in self._loaded.model(forest, _log_probs_and_misses)
            )
            for sample, log_prob, missed in zip(group, log_probs, misses, strict=True):
                scores[sample.index] = (log_prob, not missed)
        return scores


def _log_probs_and_misses(logits: TargetLogits) -> tuple[torch.Tensor, torch.Tensor]:
    starts = range(0, logits.hidden.shape[1], logits.chunk_size)
    likeliest = torch.cat([logits.at(slice(start, start + logits.chunk_size)).argmax(-1) for start in starts])
    return logits.log_probs(), (likeliest != logits.targets.token).float()


def task_manager(tasks: list[str], include_path: str | None) -> TaskManager:
    manager = TaskManager(include_path=include_path)
    for task in tasks:
        if task not in manager.all_tasks:
            raise UserError(f"lm-eval has no task '{task}'. {suggest(task, manager.all_tasks)[:200]}")
    return manager


def run_tasks(loaded: LoadedModel, tasks: list[str], manager: TaskManager, limit: int | None) -> dict[str, float]:
    results = lm_eval.simple_evaluate(_Model(loaded), tasks=tasks, task_manager=manager, limit=limit, bootstrap_iters=0)
    return {
        f"{task} {metric.removesuffix(',none')}": value
        for task, metrics in results["results"].items()
        for metric, value in metrics.items()
        if isinstance(value, float) and "stderr" not in metric
    }
