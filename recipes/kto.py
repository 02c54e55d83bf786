"""Train with KTO on answers that are labelled good or bad, on one device or many.

    tune run kto model=runs/sft/final dataset=labelled.jsonl

The loss is from Ethayarajh et al. 2024. Its KL baseline is estimated over the whole step, so it does not depend on how
the step is split into passes (micro-batches) or across devices. Add a `lora` section to train adapters.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.config import KTOConfig
from torchtune_neuron.data import Forest, Sample, TokenSequence
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training import Engine, Run, Trainer, launch


def mismatched(prompt_from: Sample, answer_from: Sample, max_length: int) -> Sample:
    """Joins one sample's prompt to another sample's answer."""
    first, second = prompt_from.sequences[0], answer_from.sequences[0]
    prompt_end, answer_start = first.targets[0], second.targets[0]
    tokens = np.concatenate([first.tokens[:prompt_end], second.tokens[answer_start:]])
    weights = np.concatenate([np.zeros(prompt_end), second.weights[answer_start:]])
    images = [image for image in first.images if image.at[0] < prompt_end]
    images += [image.shifted(prompt_end - answer_start) for image in second.images if image.at[0] > answer_start]
    return Sample([TokenSequence(tokens[:max_length], weights[:max_length], images=tuple(images))])


def summed_log_probs(engine: Engine, samples: Sequence[Sample], *, reference: bool = False) -> Tensor:
    return torch.stack([per_token.sum() for per_token in engine.log_probs(samples, reference=reference)])


def with_baseline(engine: Engine, samples: Sequence[Sample], max_length: int) -> list[Sample]:
    """Attaches to each sample its reference log-probability, and the step's estimate of the KL divergence."""
    # KTO estimates the KL divergence on prompts that are paired with unrelated answers.
    unrelated = [mismatched(sample, samples[index - 1], max_length) for index, sample in enumerate(samples)]
    policy_unrelated = summed_log_probs(engine, unrelated)
    reference, reference_unrelated = summed_log_probs(engine, [*samples, *unrelated], reference=True).chunk(2)
    kl = max(0.0, (policy_unrelated - reference_unrelated).mean().item())
    return [
        replace(sample, values={"reference": log_prob, "kl": kl})
        for sample, log_prob in zip(samples, reference.tolist(), strict=True)
    ]


def kto_loss(model: TransformerDecoder, forest: Forest, config: KTOConfig) -> dict[str, Tensor]:
    """Returns the loss and its metrics, each summed over the samples of one pass."""
    kto = config.kto
    log_probs = model(forest)
    # `sum_by_answer` puts a good answer in column 0 and a bad one in column 1, like a pair's chosen and rejected.
    is_bad = forest.sum_by_answer(torch.ones_like(log_probs))[:, 1] > 0
    log_ratio = forest.sum_by_answer(log_probs).sum(1) - forest.values["reference"]
    margin = kto.beta * (log_ratio - forest.values["kl"]) * torch.where(is_bad, -1, 1)
    loss = torch.where(is_bad, kto.undesirable_weight, kto.desirable_weight) * (1 - margin.sigmoid())

    values = {"loss": loss, "kl": forest.values["kl"], "margin": margin, "accuracy": margin > 0}
    is_sample = forest.samples >= 0  # the other entries are padding
    return {name: torch.where(is_sample, value.float(), 0).sum() for name, value in values.items()}


def main(config: KTOConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        objective = partial(kto_loss, config=config)
        add_baseline = partial(with_baseline, max_length=run.longest_sequence)

        def validate(engine: Engine) -> dict[str, float]:
            return run.validate(engine, objective, per="sample", samples=partial(add_baseline, engine))

        trainer = Trainer(run, model, objective, per="sample", validate=validate)
        for step in trainer.steps():
            for forest in step.passes(add_baseline(trainer.engine, step.samples)):
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
