"""Answers a few validation prompts at each validation, so that the user can watch the model learn."""

from typing import Any

import numpy as np

from torchtune_neuron.engine import Engine
from torchtune_neuron.forest.sample import Exchange, PlacedImage
from torchtune_neuron.generation.image_names import image_names
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.generation.thinking import Answered, Answerer
from torchtune_neuron.training.run import Run
from torchtune_neuron.utils.console import log

_ANSWER_TOKENS, _REASONING_TOKENS, _SHOWN_CHARACTERS = 128, 1024, 100


class ValidationAnswers:
    def __init__(self, run: Run, engine: Engine) -> None:
        self._run, self._engine, self._log = run, engine, run.folder.val_answers
        self._rows: list[int] = []
        self._exchanges: list[Exchange] = []
        held_out, count = run.data.validation, run.config.val_answers
        if not (held_out and count) or held_out.has_placeholders:
            return
        if obstacle := engine.sampling_obstacle():
            log.info(f"Validation prompts will not be answered, because {obstacle}.")
            return
        for index in np.unique(np.linspace(0, len(held_out) - 1, min(count, len(held_out))).astype(int)):
            if exchange := held_out[index].last_exchange():
                self._rows.append(int(held_out.rows[index]))
                self._exchanges.append(exchange)

    def answer(self, step: int) -> None:
        """Generates greedy answers, logs them, and appends them to val_answers.jsonl."""
        if not self._exchanges:
            return
        chat_format = self._run.job.chat_format
        answerer = Answerer(chat_format, self._engine.sampler.stop_tokens, self._complete)
        answers = answerer.answer(self._exchanges, _REASONING_TOKENS, _ANSWER_TOKENS)
        if not self._run.group.is_main:
            return
        if self._run.saved and step == self._run.saved.step:  # a resumed run may validate this step again
            self._log.restart_after(step - 1)
        lines = []
        for row, exchange, answered in zip(self._rows, self._exchanges, answers, strict=True):
            asked = {"prompt": chat_format.tokenizer.decode(exchange.prompt.tolist()), **image_names(exchange.images)}
            lines.append({"step": step, "row": row, **asked, **answered.record()})
            log.info(f"  row {row}: {_shown(answered)} (expected {answered.expected.text[:_SHOWN_CHARACTERS]!r})")
        self._log.append(lines)

    def _complete(
        self, prompts: list[Any], limits: list[int], images: list[tuple[PlacedImage, ...]]
    ) -> list[Completion]:
        context = self._run.job.base.architecture.max_seq_len
        requests = [
            Request(prompt.tolist(), min(limit, context - len(prompt)), images=own)
            for prompt, limit, own in zip(prompts, limits, images, strict=True)
        ]
        return [completion for (completion,) in self._engine.sampler.complete(requests, Sampling())]


def _shown(answered: Answered) -> str:
    if answered.generated.answer is None:
        return "no answer, cut off while reasoning" if answered.is_cut_off else "no answer, only reasoning"
    return repr(answered.generated.text[:_SHOWN_CHARACTERS])
