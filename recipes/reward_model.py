"""Train a reward model on preference pairs, on one device or many.

    tune run reward_model model=runs/sft/final dataset=pairs.jsonl

An output head with a single output scores each chat at its last token. The loss is from Bradley and Terry (1952).
Add a `lora` section to train adapters.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchtune_neuron.config import RewardModelConfig
from torchtune_neuron.data import Forest
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.training import Run, Trainer, launch


def ranking_loss(model: TransformerDecoder, forest: Forest, center_weight: float) -> dict[str, Tensor]:
    """Returns the loss and its metrics, each summed over the pairs of one pass (micro-batch)."""
    chosen, rejected = forest.sum_by_answer(model(forest, TargetLogits.scores)).unbind(1)
    loss = -logsigmoid(chosen - rejected - forest.values["margin"])  # the dataset's margin for each pair, or 0
    loss = loss + center_weight * (chosen + rejected).square()  # keeps the scores centred on 0

    values = {"loss": loss, "margin": chosen - rejected, "accuracy": chosen > rejected}
    is_pair = forest.samples >= 0  # the other entries are padding
    return {name: torch.where(is_pair, value.float(), 0).sum() for name, value in values.items()}


def main(config: RewardModelConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()

        objective = partial(ranking_loss, center_weight=config.reward_model.center_weight)
        trainer = Trainer(run, model, objective, per="sample")
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
