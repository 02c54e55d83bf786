"""Scores rollouts with a list of rewards, which get the arguments that TRL would give them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.replies import Reply
from torchtune_neuron.training.rl.rewards import Reward
from torchtune_neuron.training.rl.rollout import Rollout
from torchtune_neuron.training.rl.turn_reader import TurnReader

_PROVIDED_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_BEFORE_TRAINING = SimpleNamespace(global_step=0, max_steps=0, epoch=0.0)


class Scores(NamedTuple):
    total: Tensor  # [rollouts] the weighted sum of the rewards, with NaN where every reward returned None
    metrics: dict[str, list[float]]  # the values of each reward, and those that it logged


class Scorer:
    def __init__(
        self,
        names: Sequence[str],
        chat_format: ChatFormat,
        device: str,
        dtype: str,
        weights: Sequence[float] | None = None,
        find: Callable[[str, str, str], Reward] = Reward.find,
    ) -> None:
        """Loads the rewards. `device` and `dtype` are for reward models."""
        self._rewards = [find(name, device, dtype) for name in names]
        self._weights = list(weights or [1.0] * len(names))
        self._decode, self.reader = chat_format.tokenizer.decode, TurnReader(chat_format)
        self._columns: dict[str, None] = {}

    def require_columns(self, columns: Iterable[str], *, has_environments: bool = False) -> None:
        """Refuses a reward that needs a column which is not among these. A row that lacks one of them passes None."""
        self._columns = dict.fromkeys(columns)
        provided = [*_PROVIDED_ARGUMENTS, *(["environments"] if has_environments else [])]
        for reward in self._rewards:
            reward.require_arguments([*provided, *self._columns])

    def score(
        self, rollouts: Sequence[Rollout], state: Any = _BEFORE_TRAINING, environments: Sequence[Any] | None = None
    ) -> Scores:
        """Calls each reward once. `state` is their `trainer_state`, and `environments` has each rollout's."""
        replies, rows = self._replies(rollouts), [f"row {rollout.row}" for rollout in rollouts]
        lists = self._lists(rollouts, replies) | ({"environments": list(environments)} if environments else {})
        metrics: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: list[Any]) -> None:
            for rollout, value in zip(rollouts, values, strict=False):
                rollout.notes[column] = value

        def log_metric(name: str, value: float) -> None:
            metrics[f"rewards/{name}"].append(float(value))

        others = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        answers = {"completions": replies, "answer": lists.get("answer", [None] * len(rows))}
        found = [
            reward(answers, {"reader": self.reader.replies}, rows)
            if reward.judges_answers
            else reward(lists, others, rows)
            for reward in self._rewards
        ]
        short_names = [reward.short_name for reward in self._rewards]
        for number, (name, values) in enumerate(zip(short_names, found, strict=True)):
            if short_names.count(name) > 1:
                name += f"_{number}"
            metrics[f"rewards/{name}"] += [value for value in values if not math.isnan(value)]

        from_environments = [math.nan] * len(rollouts)
        for place, transcript in enumerate(rollout.transcript for rollout in rollouts):
            if transcript and transcript.reward is not None:
                from_environments[place] = transcript.reward
                metrics[f"rewards/{transcript.environment_name}"].append(transcript.reward)
        by_reward = torch.tensor([*found, from_environments], dtype=torch.float64)
        weighted = by_reward * torch.tensor([*self._weights, 1], dtype=torch.float64)[:, None]
        return Scores(torch.where(by_reward.isnan().all(0), torch.nan, weighted.nansum(0)), metrics)

    def _lists(self, rollouts: Sequence[Rollout], replies: list[Reply]) -> dict[str, list[Any]]:
        """Returns the arguments that have an entry for each rollout."""
        names = {name: None for rollout in rollouts for name in rollout.columns} | self._columns
        lists = {
            name: [rollout.columns.get(name) for rollout in rollouts]
            for name in names
            if name not in ("completion", *_PROVIDED_ARGUMENTS)
        }
        lists["prompts"] = [rollout.prompt for rollout in rollouts]
        lists["completions"] = list(map(self._as_in_trl, rollouts, replies))
        lists["completion_ids"] = [list(rollout.completion_ids) for rollout in rollouts]
        return lists

    def _replies(self, rollouts: Sequence[Rollout]) -> list[Reply]:
        """Returns each rollout's last turn, parsed."""
        replies, prompt, ids = [], "", None
        for rollout in rollouts:
            if rollout.transcript:
                replies.append(rollout.transcript.last_reply)
                continue
            if rollout.prompt_ids is not ids:  # decode the prompt once per group
                prompt = self._decode((ids := rollout.prompt_ids).tolist())
            replies.append(self.reader.reply(rollout.completion, prompt))
        return replies

    def _as_in_trl(self, rollout: Rollout, reply: Reply) -> Any:
        """Returns a completion in the form that TRL passes to a reward function.

        Without tools, TRL splits a chat completion into its parts only if the tokenizer has a response schema.
        """
        if rollout.transcript:
            return rollout.transcript.messages
        if not isinstance(rollout.prompt, list):
            return rollout.text
        if self.reader.has_response_schema:
            return [self.reader.message(reply)]
        return [{"role": "assistant", "content": rollout.text}]
