"""Train with reinforcement learning from reward functions (GRPO), on one device or many.

    tune run grpo model=runs/sft/final dataset=problems.jsonl grpo.rewards=[rewards.py:correct]

GRPO is from Shao et al. 2024. `grpo.loss` also offers the normalizations of DAPO (Yu et al. 2025) and Dr. GRPO (Liu et
al. 2025). A group's completions share their prompt, which is computed once in sampling and once in training. Add a
`lora` section to train adapters. With `grpo.tools` or `grpo.environment`, a rollout is an episode of several turns. Its
`completion` has only the sampled tokens, and the tools' results are context in its `sample`.
"""

import torch
from torch import Tensor

from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.data import Forest, Sample
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training import Engine, Rollout, Rollouts, Run, Trainer, launch, token_loss


def advantages_of(rewards: Tensor, scale: str) -> Tensor:
    """Returns how much better each completion is than its group's mean.

    `rewards` is [prompts, group_size]. An unscored completion has a reward of NaN, and gets an advantage of 0.
    """
    # Subtracting the group's maximum first makes the advantages exactly 0 when all its rewards are equal.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    centred = shifted - shifted.nanmean(1, keepdim=True)
    if scale == "none":
        return centred.nan_to_num(0)

    deviations = (rewards - rewards.nanmean()).view(1, -1) if scale == "batch" else centred
    count = (~deviations.isnan()).sum(1, keepdim=True)
    std = (deviations.square().nansum(1, keepdim=True) / (count - 1)).sqrt()
    return (centred / (std + 1e-4)).nan_to_num(0)


def training_samples(
    engine: Engine, rollouts: list[Rollout], advantages: Tensor, config: GRPOConfig
) -> tuple[list[Sample], float]:
    """Returns the samples to train on, and the number to divide their summed loss by."""
    grpo = config.grpo
    scored = list(zip(rollouts, advantages.flatten().tolist(), strict=True))
    if grpo.mask_truncated:
        scored = [(rollout, advantage) for rollout, advantage in scored if rollout.completion.ending != "length"]

    if grpo.loss == "dapo":
        divisor = max(1, sum(len(rollout.completion.tokens) for rollout, _ in scored))
    elif grpo.loss == "dr_grpo":
        divisor = len(rollouts) * grpo.max_new_tokens
    else:
        divisor = len(rollouts)

    # Without a KL penalty, a completion with an advantage of 0 has no gradient, so it is skipped.
    trained = [(rollout, advantage) for rollout, advantage in scored if advantage or grpo.beta]
    if not trained:  # the optimizer still steps, on a gradient of zero
        trained = [(rollouts[0], 0.0)]

    # Per-token log-probabilities that stay fixed during the step. `policy_loss` finds them in `forest.values`.
    unweighted = [rollout.sample() for rollout, _ in trained]
    fixed = {}
    if grpo.updates_per_rollout > 1:
        fixed["old"] = engine.log_probs(unweighted, temperature=grpo.temperature)
    if grpo.beta and scored:
        fixed["reference"] = engine.log_probs(unweighted, temperature=grpo.temperature, reference=True)

    samples = []
    for index, (rollout, advantage) in enumerate(trained):
        values = {name: log_probs[index].numpy() for name, log_probs in fixed.items()}
        weight = 1 / len(rollout.completion.tokens) if grpo.loss == "grpo" else 1
        samples.append(rollout.sample(weight, advantage=advantage, sampled=rollout.completion.log_probs, **values))
    return samples, divisor


def policy_loss(model: TransformerDecoder, forest: Forest, config: GRPOConfig) -> dict[str, Tensor]:
    """Returns the clipped policy-gradient loss and its metrics, each summed over the tokens of one pass."""
    grpo = config.grpo
    log_probs = model(forest, lambda logits: logits.at_temperature(grpo.temperature).log_probs())
    log_probs = torch.where(forest.targets.weight != 0, log_probs, 0)  # padding has a weight of 0
    old_log_probs = forest.values.get("old", log_probs.detach())

    ratio = (log_probs - old_log_probs).exp()
    epsilon_high = grpo.epsilon if grpo.epsilon_high is None else grpo.epsilon_high
    unclipped = ratio * forest.values["advantage"]
    clipped = ratio.clamp(1 - grpo.epsilon, 1 + epsilon_high) * forest.values["advantage"]
    values = {
        "loss": -torch.min(unclipped, clipped),
        "clipped": clipped < unclipped,
        "sampler_gap": (old_log_probs - forest.values["sampled"]).abs(),
    }

    if "reference" in forest.values:
        log_ratio = forest.values["reference"] - log_probs
        values["kl"] = ratio * (log_ratio.exp() - log_ratio - 1)
        values["loss"] = values["loss"] + grpo.beta * values["kl"]
    return {name: (value * forest.targets.weight).sum() for name, value in values.items()}


def main(config: GRPOConfig) -> None:
    with Run(config) as run:
        rollouts = Rollouts(run)  # checks the rewards and tools before any weights load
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
            for _ in step.updates():  # grpo.updates_per_rollout times
                for forest in step.passes(samples, divisor):
                    step.backward(policy_loss(model, forest, config))
                step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
