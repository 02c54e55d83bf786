"""What is written down about scored rollouts: their metrics, and a line for each."""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from torchtune_neuron.generation.image_names import image_names
from torchtune_neuron.training.rl.rollout import Rollout

HELD_OUT_METRICS = ("reward", "completion_length", "turns", "tools/call_frequency", "tools/failure_frequency")


def summary(rollouts: list[Rollout], rewards: Tensor, by_reward: dict[str, list[float]]) -> dict[str, float]:
    completions, scored = [rollout.completion for rollout in rollouts], rewards[~rewards.isnan()]
    means = {
        "reward": scored.mean().nan_to_num().item(),
        "reward_std": scored.std().item() if len(scored) > 1 else 0.0,
        **{name: float(np.mean(values)) for name, values in by_reward.items() if values},
        "completion_length": float(np.mean([len(completion.tokens) for completion in completions])),
        "truncated": float(np.mean([completion.ending == "length" for completion in completions])),
        "entropy": -float(np.concatenate([completion.log_probs for completion in completions]).mean()),
    }
    if counts := sum((rollout.transcript.counts for rollout in rollouts if rollout.transcript), Counter[str]()):
        means["turns"] = counts["turns"] / len(rollouts)
        means["tools/call_frequency"] = counts["calls"] / len(rollouts)
        means["tools/failure_frequency"] = (counts["errors"] + counts["timeouts"]) / max(1, counts["calls"])
        means |= {f"tools/{name}": counts[name] for name in ("errors", "timeouts", "bad_calls", "cut_results")}
    return means


def line_of(rollout: Rollout, reward: float, **numbers: float) -> dict[str, Any]:
    line = {
        "row": rollout.row,
        "completion": rollout.text,
        "reward": None if math.isnan(reward) else reward,
        **numbers,
        "stop_reason": rollout.stop_reason,
        "messages": rollout.messages,
        **image_names(rollout.images),
        "prompt_ids": rollout.prompt_ids.tolist(),
        "completion_ids": rollout.completion_ids,
        "completion_mask": rollout.completion_mask,
    }
    return line | {name: value for name, value in rollout.notes.items() if name not in ("step", *line)}
