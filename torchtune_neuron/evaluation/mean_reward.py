"""Measures a saved model's mean reward on held-out prompts, which it answers as in GRPO, with any tools."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.evaluation.answer_lines import Line, place_of
from torchtune_neuron.evaluation.coverage import unscored_rows
from torchtune_neuron.evaluation.held_out import read_like
from torchtune_neuron.evaluation.intervals import of_mean
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.generation.answering import sampler_for
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.reward_scores import require_vision
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.rl.arena import Arena
from torchtune_neuron.training.rl.prompt import Prompt
from torchtune_neuron.training.rl.records import HELD_OUT_METRICS, line_of, summary
from torchtune_neuron.training.rl.rewards import Reward
from torchtune_neuron.training.rl.rollout import Rollout
from torchtune_neuron.training.rl.scoring import Scorer
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.seeds import derive_seed

_ROLLOUTS_AT_ONCE = 256


class Judge(NamedTuple):
    """How the responses of every model are generated and rewarded."""

    section: dict[str, Any]  # the `grpo` keys
    is_asked_for: bool  # otherwise these are a run's own rewards, which may not suit every dataset
    is_greedy: bool  # one greedy response to each prompt, in place of a sampled group
    device: str
    dtype: str
    find: Callable[[str, str, str], Reward]  # loads each reward model only once


class MeanReward:
    def __init__(
        self, model: SavedModel, finetuned: SavedModel, config: GRPOConfig, judge: Judge, limit: int | None
    ) -> None:
        """Reads the data as `finetuned` did, and loads the rewards and tools. It loads none of the model's weights."""
        self.config, self.dataset, self._grpo = config, read_like(finetuned, config, model, "prompts"), config.grpo
        self._is_greedy, self._group_size = judge.is_greedy, 1 if judge.is_greedy else config.grpo.group_size
        self._max_seq_len = config.max_seq_len or model.base.architecture.max_seq_len
        self._prompts = [self._prompt(index) for index in range(len(self.dataset))[:limit]]

        grpo, chat_format = config.grpo, model.chat_format
        self._arena = Arena(grpo, chat_format, model.stop_tokens, self._max_seq_len) if grpo.agent else None
        if self._arena:
            self._arena.require_columns(self._prompts)
        if self.dataset.has_images:
            require_vision(grpo.reward_models)
        self._scorer = Scorer(
            as_list(grpo.rewards), chat_format, judge.device, judge.dtype, grpo.reward_weights, judge.find
        )
        columns = (name for prompt in self._prompts for name in prompt.columns)
        self._scorer.require_columns(columns, has_environments=bool(grpo.environment))

    def measure(self, loaded: LoadedModel) -> tuple[Measures, list[Line]]:
        """Returns the scores, and a line for each rollout."""
        sampler, at_once = sampler_for(loaded), max(1, _ROLLOUTS_AT_ONCE // self._group_size)
        rollouts, totals = [], []
        for start in progress(range(0, len(self._prompts), at_once), desc="Sampling", leave=False):
            rollouts += (sampled := self._sample(sampler, self._prompts[start : start + at_once]))
            environments = self._arena.environments if self._arena else None
            totals.append(self._scorer.score(sampled, environments=environments).total)
        rewards = torch.cat(totals)
        means, measures = summary(rollouts, rewards, {}), Measures({"samples": len(self._prompts)})
        measures.scores |= unscored_rows(self.dataset)
        # A prompt's rollouts are correlated, so the interval comes from the spread between prompts.
        by_prompt = rewards.view(len(self._prompts), -1).nanmean(1).numpy()
        by_prompt = by_prompt[~np.isnan(by_prompt)]
        interval = of_mean(means["reward"], by_prompt) if len(by_prompt) > 1 else None
        measures.add("reward", means["reward"] if len(by_prompt) else None, interval)
        measures.add("not_rewarded", int(rewards.isnan().sum()))
        measures.scores |= {name: means[name] for name in (*HELD_OUT_METRICS[1:], "truncated") if name in means}
        places = (place_of(self.dataset, number // self._group_size) for number in range(len(rollouts)))
        return measures, list(map(Line, places, map(line_of, rollouts, rewards.tolist())))

    def _prompt(self, index: int) -> Prompt:
        seeds = [derive_seed(0, "held out", index, member) for member in range(self._group_size)]
        return Prompt.of(self.dataset, index, seeds)

    def _sample(self, sampler: Sampler, prompts: list[Prompt]) -> list[Rollout]:
        grpo = self._grpo
        sampling = Sampling(
            temperature=0.0 if self._is_greedy else grpo.temperature, top_k=grpo.top_k, top_p=grpo.top_p
        )
        if self._arena:
            return self._arena.play(sampler, prompts, sampling)
        requests = [prompt.request(grpo.max_new_tokens, self._max_seq_len, sampling) for prompt in prompts]
        groups = zip(prompts, sampler.complete(requests), strict=True)
        return [prompt.rollout(each, self._scorer.reader.text(each)) for prompt, group in groups for each in group]
