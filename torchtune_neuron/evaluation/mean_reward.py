"""Measures a saved model's mean reward on held-out prompts, which it answers as in GRPO, with any tools."""

from typing import Any

import numpy as np
import torch

from torchtune_neuron.config import GRPOConfig, load_config
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.evaluation.held_out import apply_template_keys, read_like, require_data_keys
from torchtune_neuron.evaluation.intervals import of_mean
from torchtune_neuron.generation.answering import sampler_for
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.rl.arena import Arena
from torchtune_neuron.training.rl.prompt import Prompt
from torchtune_neuron.training.rl.records import HELD_OUT_METRICS, line_of, summary
from torchtune_neuron.training.rl.rollout import Rollout
from torchtune_neuron.training.rl.scoring import Scorer
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.seeds import derive_seed

_ROLLOUTS_AT_ONCE = 256


class MeanReward:
    def __init__(
        self, model: SavedModel, finetuned: SavedModel, overrides: list[str], device: str, dtype: str, limit: int | None
    ) -> None:
        """Reads the data as `finetuned` did, and loads the rewards and tools. It loads none of the model's weights.

        Only `overrides` name code. A run's folder may have been downloaded, so the code that it names is not run.
        """
        keys = [override.partition("=")[0] for override in overrides]
        require_data_keys([key for key in keys if key.partition(".")[0] != "grpo"], "tune eval")
        config = load_config(GRPOConfig, None, ["model=unused", "max_steps=1", *overrides])
        apply_template_keys(model, config)
        self.dataset, self._grpo = read_like(finetuned, config, model, "prompts"), config.grpo
        self._max_seq_len = config.max_seq_len or model.base.architecture.max_seq_len
        self._prompts = [self._prompt(index) for index in range(len(self.dataset))[:limit]]

        grpo, chat_format = config.grpo, model.chat_format
        self._arena = Arena(grpo, chat_format, model.stop_tokens, self._max_seq_len) if grpo.agent else None
        if self._arena:
            self._arena.require_columns(self._prompts)
        self._scorer = Scorer(as_list(grpo.rewards), chat_format, device, dtype, grpo.reward_weights)
        columns = (name for prompt in self._prompts for name in prompt.columns)
        self._scorer.require_columns(columns, has_environments=bool(grpo.environment))

    def measure(self, loaded: LoadedModel) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the scores, and a line for each rollout."""
        sampler, at_once = sampler_for(loaded), max(1, _ROLLOUTS_AT_ONCE // self._grpo.group_size)
        rollouts, totals = [], []
        for start in progress(range(0, len(self._prompts), at_once), desc="Sampling", leave=False):
            rollouts += (sampled := self._sample(sampler, self._prompts[start : start + at_once]))
            environments = self._arena.environments if self._arena else None
            totals.append(self._scorer.score(sampled, environments=environments).total)
        rewards = torch.cat(totals)
        means = summary(rollouts, rewards, {})
        scores: dict[str, Any] = {"samples": len(self._prompts)}
        scores |= {name: means[name] for name in (*HELD_OUT_METRICS, "truncated") if name in means}
        # A prompt's rollouts are correlated, so the interval comes from the spread between prompts.
        by_prompt = rewards.view(len(self._prompts), -1).nanmean(1).numpy()
        if len(by_prompt := by_prompt[~np.isnan(by_prompt)]) > 1:
            scores["intervals"] = {"reward": of_mean(means["reward"], by_prompt)}
        return scores, list(map(line_of, rollouts, rewards.tolist()))

    def _prompt(self, index: int) -> Prompt:
        seeds = [derive_seed(0, "held out", index, member) for member in range(self._grpo.group_size)]
        return Prompt.of(self.dataset, index, seeds)

    def _sample(self, sampler: Sampler, prompts: list[Prompt]) -> list[Rollout]:
        grpo = self._grpo
        sampling = Sampling(temperature=grpo.temperature, top_k=grpo.top_k, top_p=grpo.top_p)
        if self._arena:
            return self._arena.play(sampler, prompts, sampling)
        requests = [prompt.request(grpo.max_new_tokens, self._max_seq_len, sampling) for prompt in prompts]
        groups = zip(prompts, sampler.complete(requests), strict=True)
        return [prompt.rollout(each, self._scorer.reader.text(each)) for prompt, group in groups for each in group]
