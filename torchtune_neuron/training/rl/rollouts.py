"""Samples, scores and records a step's completions or episodes, across all of a run's processes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.step import Step
from torchtune_neuron.forest import Sample
from torchtune_neuron.generation.loading import stop_tokens
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.rl.arena import Arena
from torchtune_neuron.training.rl.own_code import record_code
from torchtune_neuron.training.rl.prompt import Prompt
from torchtune_neuron.training.rl.records import HELD_OUT_METRICS, line_of, summary
from torchtune_neuron.training.rl.rollout import Rollout
from torchtune_neuron.training.rl.scoring import Scorer, Scores
from torchtune_neuron.training.rl.turn_reader import TurnReader
from torchtune_neuron.training.run import Run
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.seeds import derive_seed

_ROWS_SAMPLED_FOR_COLUMNS, _STEPS_BETWEEN_WARNINGS = 1000, 10


class Rollouts:
    """Every process must make the same calls. Each samples its share of the prompts, and runs their tools.

    The main process runs the rewards, on a whole step's completions. But environments cannot leave their process, so
    with those, each process scores the episodes that it played.
    """

    def __init__(self, run: Run) -> None:
        """Loads the rewards and tools now, so that a mistake in one is reported before any weights load."""
        assert isinstance(run.config, GRPOConfig)
        self._run, self._grpo = run, run.config.grpo
        self._sampling = Sampling(temperature=self._grpo.temperature, top_k=self._grpo.top_k, top_p=self._grpo.top_p)
        self._reader, self._log = TurnReader(run.job.chat_format), run.folder.rollouts
        self._arena: Arena | None = None
        self._metrics: dict[str, list[float]] = {}
        self._warned_at = -math.inf
        run.group.on_each(self._start)

    def sample(self, engine: Engine, prompts: Sequence[Sample], step: int) -> list[Rollout]:
        """Returns each prompt's group of rollouts in turn. They depend only on the weights, the seed and `step`."""
        run, grpo = self._run, self._grpo
        asked = [self._prompt(sample, step, place) for place, sample in enumerate(prompts)]
        if arena := self._arena:
            own = asked[run.group.rank :: run.group.size]
            with engine.sampler.open() as sampler:
                return self._in_order(run.group.on_each(lambda: arena.play(sampler, own, self._sampling)))
        requests = [prompt.request(grpo.max_new_tokens, run.longest_sequence, self._sampling) for prompt in asked]
        groups = zip(asked, engine.sampler.complete(requests, self._sampling), strict=True)
        return [prompt.rollout(each, self._reader.text(each)) for prompt, group in groups for each in group]

    def score(self, rollouts: list[Rollout], step: int) -> Tensor:
        """Returns the weighted sum of the rewards, [prompts, group_size], with NaN where every reward returned None."""
        batches, done = self._run.batches, max(0, step - 1)
        state = SimpleNamespace(
            global_step=done, max_steps=batches.total_steps, epoch=batches.epochs * done / batches.total_steps
        )
        if self._arena and self._grpo.environment:
            total, self._metrics = self._score_where_played(rollouts, state, self._arena.environments)
        else:
            total, self._metrics = self._run.group.on_main(lambda: self._scorer.score(rollouts, state))
        return total.view(-1, self._grpo.group_size)

    def record(self, step: Step, rollouts: list[Rollout], rewards: Tensor, advantages: Tensor) -> None:
        """Logs the step's rewards, and appends its completions to rollouts.jsonl."""
        tied = (advantages == 0).all(1).float().mean().item()
        step.log(**summary(rollouts, rewards, self._metrics), tied_groups=tied)
        if tied == 1 and step.number >= self._warned_at + _STEPS_BETWEEN_WARNINGS:
            self._warned_at = step.number
            log.warning(
                f"Step {step.number}: the rewards within every group are equal, so there is nothing to learn from. "
                f"Read {self._log.file.name}, and try a reward with partial credit, a higher grpo.max_new_tokens "
                "or a larger grpo.group_size."
            )
        if self._run.group.is_main:
            scored = zip(rollouts, rewards.flatten().tolist(), advantages.flatten().tolist(), strict=True)
            self._log.append(
                {"step": step.number} | line_of(rollout, reward, advantage=advantage)
                for rollout, reward, advantage in scored
            )

    def validate(self, engine: Engine) -> dict[str, float]:
        """Returns the mean reward on the validation prompts, with the same seeds every time. The loss is -reward."""
        rollouts, rewards = [], []
        for number, batch in enumerate(self._run.validation_batches(), 1):
            rollouts += (sampled := self.sample(engine, batch.samples, -number))
            rewards.append(self.score(sampled, 0))  # now, since the next batch resets the environments
        means = summary(rollouts, torch.cat(rewards), {})
        return {"loss": -means["reward"]} | {name: means[name] for name in HELD_OUT_METRICS if name in means}

    def _start(self) -> None:
        run, grpo, train = self._run, self._grpo, self._run.data.train
        indices = np.unique(np.linspace(0, len(train) - 1, _ROWS_SAMPLED_FOR_COLUMNS).astype(int))
        prompts = [Prompt.of(train, index, []) for index in indices]
        if grpo.agent:
            stops = stop_tokens(run.job.base.files.folder if run.job.base.files else None, run.job.chat_format)
            self._arena = Arena(grpo, run.job.chat_format, stops, run.longest_sequence)
            self._arena.require_columns(prompts)
        if run.group.is_main or grpo.environment:
            dtype = {"mixed": "bf16"}.get(run.config.dtype, run.config.dtype)
            names = as_list(grpo.rewards)
            self._scorer = Scorer(names, run.job.chat_format, run.config.device, dtype, grpo.reward_weights)
            columns = (name for prompt in prompts for name in prompt.columns)
            self._scorer.require_columns(columns, has_environments=bool(grpo.environment))
        if run.group.is_main:
            record_code(run.folder.path, vars(grpo))

    def _prompt(self, sample: Sample, step: int, place: int) -> Prompt:
        run, data = self._run, self._run.data
        seeds = [
            derive_seed(run.config.seed, "rollout", step, place, member) for member in range(self._grpo.group_size)
        ]
        if data.validation and sample.index >= len(data.train):
            prompt = Prompt.of(data.validation, sample.index - len(data.train), seeds)
        else:
            prompt = Prompt.of(data.train, sample.index, seeds)
        return prompt._replace(sequence=sample.sequences[0])  # a recipe may have changed its tokens

    def _score_where_played(self, rollouts: list[Rollout], state: Any, environments: list[Any]) -> Scores:
        group, size = self._run.group, self._grpo.group_size
        own = [rollout for place, rollout in enumerate(rollouts) if place // size % group.size == group.rank]

        def score() -> tuple[list[Any], dict[str, list[float]]]:
            total, metrics = self._scorer.score(own, state, environments) if own else (torch.zeros(0), {})
            return list(zip(total.tolist(), (rollout.notes for rollout in own), strict=True)), metrics

        by_rank, metrics = group.on_each(score), defaultdict[str, list[float]](list)
        scored = self._in_order([found for found, _ in by_rank])
        for rollout, (_, notes) in zip(rollouts, scored, strict=True):
            rollout.notes = notes
        for _, logged in by_rank:
            for name, values in logged.items():
                metrics[name] += values
        return Scores(torch.tensor([total for total, _ in scored], dtype=torch.float64), metrics)

    def _in_order(self, by_rank: list[list[Any]]) -> list[Any]:
        """Merges lists that have an entry for each rollout of a process. Groups are dealt to the processes in turn."""
        entries, size = [iter(own) for own in by_rank], self._grpo.group_size
        return [next(entries[place // size % len(entries)]) for place in range(sum(map(len, by_rank)))]
