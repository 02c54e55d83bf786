"""Reinforcement learning from reward functions, all weights or LoRA, on one device or many.

    tune run grpo model=runs/sft/final dataset=problems.jsonl grpo.rewards=[rewards.py:correct]

GRPO (Shao et al. 2024), with the divisors of DAPO (Yu et al. 2025) and Dr. GRPO (Liu et al. 2025).
A group is one tree, so its prompt is computed once, both to sample and to train.
"""

import torch
from torch import Tensor

from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.data import Forest, Sample
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training import Engine, Rollout, Rollouts, Run, Trainer, launch, token_loss


def advantages_of(rewards: Tensor, scale: str) -> Tensor:
    """How much better each completion is than its group. `rewards` is [prompts, group_size], and NaN if unscored."""
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)  # so that a tie gives exactly 0
    centred = shifted - shifted.nanmean(1, keepdim=True)
    spread = (rewards - rewards.nanmean()).view(1, -1) if scale == "batch" else centred
    std = (spread.square().nansum(1, keepdim=True) / ((~spread.isnan()).sum(1, keepdim=True) - 1)).sqrt()
    return (centred if scale == "none" else centred / (std + 1e-4)).nan_to_num(0)


def training_samples(
    engine: Engine, rollouts: list[Rollout], advantages: Tensor, config: GRPOConfig
) -> tuple[list[Sample], float]:
    """The samples that have a gradient, and the number that their summed loss is divided by."""
    grpo, pairs = config.grpo, zip(rollouts, advantages.flatten().tolist(), strict=True)
    counted = [(each, a) for each, a in pairs if not (grpo.mask_truncated and each.completion.ending == "length")]
    tokens = sum(len(each.completion.tokens) for each, _ in counted)
    divisor = {"dapo": max(1, tokens), "grpo": len(rollouts), "dr_grpo": len(rollouts) * grpo.max_new_tokens}[grpo.loss]
    # If none has one, the optimizer still steps, on a gradient of zero.
    trained = [(each, a) for each, a in counted if a or grpo.beta] or [(rollouts[0], 0.0)]
    plain, known = [each.sample() for each, _ in trained], {}
    if grpo.updates_per_rollout > 1:
        known["old"] = engine.log_probs(plain, temperature=grpo.temperature)
    if grpo.beta and counted:
        known["reference"] = engine.log_probs(plain, temperature=grpo.temperature, reference=True)
    samples = []
    for index, (each, advantage) in enumerate(trained):
        values = {name: found[index].numpy() for name, found in known.items()} | {"sampled": each.completion.log_probs}
        weight = 1 / len(each.completion.tokens) if grpo.loss == "grpo" else 1
        samples.append(each.sample(weight, advantage=advantage, **values))
    return samples, divisor


def policy_loss(model: TransformerDecoder, forest: Forest, config: GRPOConfig) -> dict[str, Tensor]:
    grpo, given = config.grpo, forest.values
    log_probs = model(forest, lambda logits: logits.at_temperature(grpo.temperature).log_probs())
    log_probs = torch.where(forest.targets.weight != 0, log_probs, 0)  # the rest is padding
    old = given.get("old", log_probs.detach())
    ratio, high = (log_probs - old).exp(), grpo.epsilon if grpo.epsilon_high is None else grpo.epsilon_high
    free, clipped = ratio * given["advantage"], ratio.clamp(1 - grpo.epsilon, 1 + high) * given["advantage"]
    values = {
        "loss": -torch.min(free, clipped),
        "clipped": clipped < free,
        "sampler_gap": (old - given["sampled"]).abs(),
    }
    if "reference" in given:
        gap = given["reference"] - log_probs
        values["kl"] = ratio * (gap.exp() - gap - 1)
        values["loss"] = values["loss"] + grpo.beta * values["kl"]
    return {name: (value * forest.targets.weight).sum() for name, value in values.items()}


def main(config: GRPOConfig) -> None:
    with Run(config) as run:
        rollouts = Rollouts(run)
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()

        trainer = Trainer(run, model, token_loss, validate=rollouts.validate)
        for step in trainer.steps():
            sampled = rollouts.sample(trainer.engine, step.samples, step.number)
            rewards = rollouts.score(sampled, step.number)
            advantages = advantages_of(rewards, config.grpo.scale_rewards)
            rollouts.record(step, sampled, rewards, advantages)
            samples, divisor = training_samples(trainer.engine, sampled, advantages, config)
            for _ in step.updates():
                for forest in step.passes(samples, divisor):
                    step.backward(policy_loss(model, forest, config))
                step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
