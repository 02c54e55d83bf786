"""Samples, scores and records a step's completions, and turns them into training samples."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.step import Step
from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.tokenizers.base import any_of
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader
from torchtune_neuron.training.rl.rewards import Reward
from torchtune_neuron.training.run import Run
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.seeds import derive_seed

_PROVIDED_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ROWS_SAMPLED_FOR_COLUMNS, _STEPS_BETWEEN_WARNINGS = 1000, 10


@dataclass
class Rollout:
    """One completion of one prompt."""

    row: int
    prompt_ids: np.ndarray
    completion: Completion
    text: str
    prompt: Any  # text or messages
    columns: dict[str, Any]
    notes: dict[str, Any] = field(default_factory=dict)  # extra fields for its line in rollouts.jsonl

    def sample(self, weight: float = 1.0, **values: Any) -> Sample:
        """Returns a sample that trains on the sampled tokens. Each of `values` is one number, or one per token."""
        tokens, new = np.r_[self.prompt_ids, self.completion.tokens], len(self.completion.tokens)
        return Sample(
            [TokenSequence(tokens, np.r_[np.zeros(len(self.prompt_ids)), np.full(new, weight)], values=values)]
        )


class Rollouts:
    """Every process must make the same calls. The main process runs the rewards, on a whole step's completions."""

    def __init__(self, run: Run) -> None:
        """Loads the reward functions now, so that a mistake in one is reported before any weights load."""
        assert isinstance(run.config, GRPOConfig)
        self._run, self._grpo = run, run.config.grpo
        self._sampling = Sampling(temperature=self._grpo.temperature, top_k=self._grpo.top_k, top_p=self._grpo.top_p)
        tokenizer = run.job.chat_format.tokenizer
        self._special = {tokenizer.whole_tokens[text] for text in tokenizer.special_tokens}
        self._special_text, self._reader = any_of(tokenizer.special_tokens), ReplyReader(run.job.chat_format)
        self._log = run.folder.rollouts
        self._rewards: list[Reward] = []
        self._columns: dict[str, None] = {}
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._warned_at = -math.inf
        run.group.on_main(self._start)

    def sample(self, engine: Engine, prompts: Sequence[Sample], step: int) -> list[Rollout]:
        """Returns each prompt's group of completions in turn. They depend only on the weights, the seed and `step`."""
        run, grpo, requests = self._run, self._grpo, []
        for place, ids in enumerate(sample.sequences[0].inputs for sample in prompts):
            seeds = [derive_seed(run.config.seed, "rollout", step, place, member) for member in range(grpo.group_size)]
            requests.append(Request(ids.tolist(), min(grpo.max_new_tokens, run.longest_sequence - len(ids)), seeds))
        rollouts = []
        for sample, group in zip(prompts, engine.sampler.complete(requests, self._sampling), strict=True):
            is_held_out = run.data.validation and sample.index >= len(run.data.train)
            dataset: Any = run.data.validation if is_held_out else run.data.train
            index = sample.index - len(run.data.train) if is_held_out else sample.index
            for completion in group:
                generated = completion.tokens[: -1 if completion.ending == "stop" else None]
                text = run.job.chat_format.tokenizer.decode(
                    [token for token in generated if token not in self._special]
                )
                rollouts.append(
                    Rollout(
                        int(dataset.rows[index]), sample.sequences[0].inputs, completion, text, **dataset.extra(index)
                    )
                )
        return rollouts

    def score(self, rollouts: list[Rollout], step: int) -> Tensor:
        """Returns the weighted sum of the rewards, [prompts, group_size], with NaN where every reward returned None."""
        by_reward, metrics = self._run.group.on_main(lambda: self._call_rewards(rollouts, step))
        self._metrics = metrics
        weights = torch.tensor(self._grpo.reward_weights or [1.0] * len(by_reward), dtype=torch.float64)
        total = torch.where(by_reward.isnan().all(0), torch.nan, (by_reward * weights[:, None]).nansum(0))
        return total.view(-1, self._grpo.group_size)

    def record(self, step: Step, rollouts: list[Rollout], rewards: Tensor, advantages: Tensor) -> None:
        """Logs the step's rewards, and appends its completions to rollouts.jsonl."""
        tied = (advantages == 0).all(1).float().mean().item()
        step.log(**self._summary(rollouts, rewards), tied_groups=tied)
        if tied == 1 and step.number >= self._warned_at + _STEPS_BETWEEN_WARNINGS:
            self._warned_at = step.number
            log.warning(
                f"Step {step.number}: the rewards within every group are equal, so there is nothing to learn from. "
                f"Read {self._log.file.name}, and try a reward with partial credit, a higher grpo.max_new_tokens "
                "or a larger grpo.group_size."
            )
        if self._run.group.is_main:
            self._log.append(_lines(step.number, rollouts, rewards.flatten().tolist(), advantages.flatten().tolist()))

    def validate(self, engine: Engine) -> dict[str, float]:
        """Returns the mean reward on the validation prompts, with the same seeds every time. The loss is -reward."""
        batches = enumerate(self._run.validation_batches(), 1)
        rollouts = [rollout for number, batch in batches for rollout in self.sample(engine, batch.samples, -number)]
        summary = self._summary(rollouts, self.score(rollouts, 0))
        return {
            "reward": summary["reward"],
            "loss": -summary["reward"],
            "completion_length": summary["completion_length"],
        }

    def _start(self) -> None:
        run = self._run
        dtype = {"mixed": "bf16"}.get(run.config.dtype, run.config.dtype)
        self._rewards = [Reward.find(name, run.config.device, dtype) for name in as_list(self._grpo.rewards)]
        for index in np.unique(np.linspace(0, len(run.data.train) - 1, _ROWS_SAMPLED_FOR_COLUMNS).astype(int)):
            self._columns |= dict.fromkeys(run.data.train.extra(index)["columns"])
        for reward in self._rewards:
            reward.require_arguments([*_PROVIDED_ARGUMENTS, *self._columns])

    def _replies(self, rollouts: list[Rollout]) -> list[Reply]:
        """Parses completions with their special tokens, which mark reasoning, then strips those from the answers."""
        decode, replies, prompt, ids = self._run.job.chat_format.tokenizer.decode, [], "", None
        for rollout in rollouts:
            if rollout.prompt_ids is not ids:  # decode the prompt once per group
                prompt = decode((ids := rollout.prompt_ids).tolist())
            generated = rollout.completion.tokens[: -1 if rollout.completion.ending == "stop" else None]
            reply = self._reader.read(decode(generated), prompt)
            replies.append(replace(reply, answer=reply.answer and self._special_text.sub("", reply.answer).strip()))
        return replies

    def _as_in_trl(self, rollout: Rollout, reply: Reply) -> Any:
        """Returns a completion in the form that TRL passes to a reward function.

        TRL splits a chat completion into reasoning, content and tool calls only if the tokenizer has a response schema.
        """
        if not isinstance(rollout.prompt, list):
            return rollout.text
        settings = self._run.job.chat_format.tokenizer.settings
        if not (schema := settings.get("response_template") or settings.get("response_schema")):
            return [{"role": "assistant", "content": rollout.text}]
        message: dict[str, Any] = {"role": "assistant", "content": reply.answer or ""}
        if reply.reasoning:
            message["thinking" if '"thinking"' in json.dumps(schema) else "reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in reply.calls]
        return [message]

    def _call_rewards(self, rollouts: list[Rollout], step: int) -> tuple[Tensor, dict[str, list[float]]]:
        names = {name: None for rollout in rollouts for name in rollout.columns} | self._columns
        lists = {
            name: [rollout.columns.get(name) for rollout in rollouts]
            for name in names
            if name not in ("completion", *_PROVIDED_ARGUMENTS)
        }
        lists["prompts"] = [rollout.prompt for rollout in rollouts]
        replies = self._replies(rollouts)
        lists["completions"] = list(map(self._as_in_trl, rollouts, replies))
        lists["completion_ids"] = [list(rollout.completion.tokens) for rollout in rollouts]
        metrics: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for rollout, value in zip(rollouts, values, strict=False):
                rollout.notes[column] = value

        def log_metric(name: str, value: float) -> None:
            metrics[f"rewards/{name}"].append(float(value))

        batches = self._run.batches
        done = max(0, step - 1)
        state = SimpleNamespace(
            global_step=done, max_steps=batches.total_steps, epoch=batches.epochs * done / batches.total_steps
        )
        others = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        rows = [f"row {rollout.row}" for rollout in rollouts]
        found = [
            reward(
                {"completions": replies, "answer": lists.get("answer", [None] * len(rows))},
                {"reader": self._reader},
                rows,
            )
            if reward.judges_answers
            else reward(lists, others, rows)
            for reward in self._rewards
        ]
        short_names = [reward.short_name for reward in self._rewards]
        for number, (name, values) in enumerate(zip(short_names, found, strict=True)):
            if short_names.count(name) > 1:
                name += f"_{number}"
            metrics[f"rewards/{name}"] += [value for value in values if not math.isnan(value)]
        return torch.tensor(found, dtype=torch.float64), metrics

    def _summary(self, rollouts: list[Rollout], rewards: Tensor) -> dict[str, float]:
        completions, scored = [rollout.completion for rollout in rollouts], rewards[~rewards.isnan()]
        return {
            "reward": scored.mean().nan_to_num().item(),
            "reward_std": scored.std().item() if len(scored) > 1 else 0.0,
            **{name: float(np.mean(values)) for name, values in self._metrics.items() if values},
            "completion_length": float(np.mean([len(completion.tokens) for completion in completions])),
            "truncated": float(np.mean([completion.ending == "length" for completion in completions])),
            "entropy": -float(np.concatenate([completion.log_probs for completion in completions]).mean()),
        }


def _lines(
    step: int, rollouts: list[Rollout], rewards: list[float], advantages: list[float]
) -> Iterator[dict[str, Any]]:
    for rollout, reward, advantage in zip(rollouts, rewards, advantages, strict=True):
        line = {
            "step": step,
            "row": rollout.row,
            "completion": rollout.text,
            "reward": None if math.isnan(reward) else reward,
            "advantage": advantage,
            "stop_reason": rollout.completion.ending,
            "prompt_ids": rollout.prompt_ids.tolist(),
            "completion_ids": rollout.completion.tokens,
        }
        yield line | {name: value for name, value in rollout.notes.items() if name not in line}
