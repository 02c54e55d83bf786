"""Samples the answers that a student is distilled on, and records them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchtune_neuron.config import DistillConfig
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.objectives import Objective
from torchtune_neuron.engine.step import Step
from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.generation.image_names import image_names
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.run import Run
from torchtune_neuron.utils.seeds import derive_seed


class StudentRollouts:
    """One completion for each prompt. Every process must make the same calls, and gets the same samples."""

    def __init__(self, run: Run, objective: Objective) -> None:
        """`objective` is used for validation."""
        assert isinstance(run.config, DistillConfig)
        self._run, self._distill, self._objective = run, run.config.distill, objective
        self._number = 0  # of the step that `_completions` belong to
        self._completions: list[Completion] = []

    def sample(self, engine: Engine, step: Step) -> list[Sample]:
        """Completes the step's prompts, appends them to rollouts.jsonl, and returns the samples to train on.

        The completions depend only on the weights, the seed and the step's number.
        """
        run, prompts = self._run, step.samples
        if step.number != self._number:  # a step that overflowed in fp16 is repeated with the same weights
            seeds = [derive_seed(run.config.seed, "rollout", step.number, place) for place in range(len(prompts))]
            self._number, self._completions = step.number, self._complete(engine, prompts, seeds)
            if run.group.is_main:
                run.folder.rollouts.append(map(self._line, prompts, self._completions))
        step.log(**_summary(self._completions))
        return list(map(_completed, prompts, self._completions))

    def validate(self, engine: Engine) -> dict[str, float]:
        """Returns the objective's means on fresh completions of the validation prompts, always with the same seeds."""
        run, sampled = self._run, list[Completion]()

        def complete(prompts: Sequence[Sample]) -> list[Sample]:
            indices = [prompt.index - run.batches.sample_count for prompt in prompts]
            seeds = [derive_seed(run.config.seed, "validation", index) for index in indices]
            completions = self._complete(engine, prompts, seeds)
            sampled.extend(completions)
            return list(map(_completed, prompts, completions))

        means = run.validate(engine, self._objective, samples=complete)
        return means | {"completion_length": _summary(sampled)["completion_length"]}

    def _complete(self, engine: Engine, prompts: Sequence[Sample], seeds: Sequence[int]) -> list[Completion]:
        requests = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            ids = prompt.sequences[0].inputs.tolist()
            limit = min(self._distill.max_new_tokens, self._run.longest_sequence - len(ids))
            requests.append(Request(ids, limit, [seed], images=prompt.sequences[0].images))
        groups = engine.sampler.complete(requests, Sampling(temperature=self._distill.temperature))
        return [completion for (completion,) in groups]

    def _line(self, prompt: Sample, completion: Completion) -> dict[str, Any]:
        generated = completion.tokens[:-1] if completion.ending == "stop" else completion.tokens
        return {
            "step": self._number,
            "row": int(self._run.data.train.rows[prompt.index]),
            "completion": self._run.job.chat_format.tokenizer.decode(generated),
            "stop_reason": completion.ending,
            **image_names(prompt.sequences[0].images),
            "prompt_ids": prompt.sequences[0].inputs.tolist(),
            "completion_ids": completion.tokens,
        }


def _completed(prompt: Sample, completion: Completion) -> Sample:
    ids, images = prompt.sequences[0].inputs, prompt.sequences[0].images
    weights = np.r_[np.zeros(len(ids)), np.ones(len(completion.tokens))]
    return replace(prompt, sequences=[TokenSequence(np.r_[ids, completion.tokens], weights, images=images)])


def _summary(completions: Sequence[Completion]) -> dict[str, float]:
    return {
        "completion_length": float(np.mean([len(completion.tokens) for completion in completions])),
        "truncated": float(np.mean([completion.ending == "length" for completion in completions])),
        "entropy": -float(np.concatenate([completion.log_probs for completion in completions]).mean()),
    }
