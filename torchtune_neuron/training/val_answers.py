"""A few validation prompts, answered at each validation, so that a person can watch the model learn."""

import json

import numpy as np

from torchtune_neuron.console import log
from torchtune_neuron.engine import Engine
from torchtune_neuron.files import json_line, read_text, write_text
from torchtune_neuron.generation.decoding import Request
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.run import Run

_MOST_TOKENS, _SHOWN_CHARACTERS = 128, 100


class ValidationAnswers:
    def __init__(self, run: Run, engine: Engine) -> None:
        self._run, self._engine, self._file = run, engine, run.output_dir / "val_answers.jsonl"
        self._exchanges: list[tuple[int, list[int], list[int]]] = []  # each a row, its prompt and its answer
        held_out, count = run.data.validation, run.config.val_answers
        if not (held_out and count) or held_out.has_placeholders:
            return
        if obstacle := engine.sampling_obstacle():
            log.info(f"No validation prompts are answered: {obstacle}.")
            return
        for index in np.unique(np.linspace(0, len(held_out) - 1, min(count, len(held_out))).astype(int)):
            if exchange := held_out[index].last_exchange():
                self._exchanges.append((int(held_out.rows[index]), exchange[0].tolist(), exchange[1].tolist()))

    def answer(self, step: int) -> None:
        """Logs the greedy answers, and adds them to val_answers.jsonl."""
        if not self._exchanges:
            return
        context, sampler = self._run.job.base.architecture.max_seq_len, self._engine.sampler
        requests = [
            Request(prompt, min(2 * len(answer) + 8, _MOST_TOKENS, context - len(prompt)), [0])
            for _, prompt, answer in self._exchanges
        ]
        completions = sampler.complete(requests, Sampling())
        if not self._run.group.is_main:
            return
        # A run that was killed may have written lines after its last checkpoint.
        earlier = read_text(self._file).split("\n")[:-1] if self._file.is_file() else []
        lines = [line + "\n" for line in earlier if json.loads(line)["step"] < step]
        decode = self._run.job.chat_format.tokenizer.decode
        for (row, prompt, answer), (completion,) in zip(self._exchanges, completions, strict=True):
            expected, generated = (
                decode([token for token in each if token not in sampler.stop_tokens])
                for each in (answer, completion.tokens)
            )
            record = {"step": step, "row": row, "prompt": decode(prompt), "expected": expected, "generated": generated}
            lines.append(json_line(record))
            log.info(f"  row {row}: {generated[:_SHOWN_CHARACTERS]!r} (expected {expected[:_SHOWN_CHARACTERS]!r})")
        write_text(self._file, "".join(lines))
