"""Train on answers that are labelled good or bad, all weights or LoRA, on one device or many.

    tune run kto model=runs/sft/final dataset=labelled.jsonl

The loss is that of KTO (Ethayarajh et al. 2024). Its baseline is taken over the whole step, so no layout changes it.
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


def mismatched(asking: Sample, answering: Sample, limit: int) -> Sample:
    """One sample's prompt with another's answer."""
    first, second = asking.sequences[0], answering.sequences[0]
    end, start = first.targets[0], second.targets[0]
    tokens, weights = np.r_[first.tokens[:end], second.tokens[start:]], np.r_[np.zeros(end), second.weights[start:]]
    return Sample([TokenSequence(tokens[:limit], weights[:limit])])


def with_baseline(engine: Engine, samples: Sequence[Sample], limit: int) -> list[Sample]:
    """Gives each sample its reference log-probability, and the step's estimate of the KL divergence."""
    others = [mismatched(each, samples[index - 1], limit) for index, each in enumerate(samples)]
    policy = torch.stack([each.sum() for each in engine.log_probs(others)])
    reference = torch.stack([each.sum() for each in engine.log_probs([*samples, *others], reference=True)]).view(2, -1)
    kl = max(0.0, (policy - reference[1]).mean().item())
    return [
        replace(x, values={"reference": own, "kl": kl}) for x, own in zip(samples, reference[0].tolist(), strict=True)
    ]


def kto_loss(model: TransformerDecoder, forest: Forest, config: KTOConfig) -> dict[str, Tensor]:
    kto, log_probs = config.kto, model(forest)
    is_bad = forest.sum_by_answer(torch.ones_like(log_probs))[:, 1] > 0  # a bad answer counts as a rejected one
    gain = forest.sum_by_answer(log_probs).sum(1) - forest.values["reference"]
    lead = kto.beta * (gain - forest.values["kl"]) * torch.where(is_bad, -1, 1)
    loss = torch.where(is_bad, kto.undesirable_weight, kto.desirable_weight) * (1 - lead.sigmoid())
    values = {"loss": loss, "kl": forest.values["kl"], "margin": lead, "accuracy": lead > 0}
    return {name: torch.where(forest.samples >= 0, value.float(), 0).sum() for name, value in values.items()}


def main(config: KTOConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        objective, limit = partial(kto_loss, config=config), run.longest_sequence

        def validate(engine: Engine) -> dict[str, float]:
            return run.validate(engine, objective, per="sample", samples=partial(with_baseline, engine, limit=limit))

        trainer = Trainer(run, model, objective, per="sample", validate=validate)
        for step in trainer.steps():
            for forest in step.passes(with_baseline(trainer.engine, step.samples, limit)):
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
