"""Train on preference pairs, all weights or LoRA, on one device or many.

    tune run dpo model=runs/sft/final dataset=pairs.jsonl

The losses are those of DPO (Rafailov et al. 2023), IPO (Azar et al. 2023), SimPO (Meng et al. 2024) and
ORPO (Hong et al. 2024). A pair is one tree, so its prompt is computed once for both answers.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchtune_neuron.config import DPOConfig
from torchtune_neuron.data import Forest
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training import Run, Trainer, launch, reference_log_probs


def preference_loss(
    model: TransformerDecoder, forest: Forest, config: DPOConfig, reference: Tensor | None
) -> dict[str, Tensor]:
    """Sums over the forest's pairs. Tensors of [pairs, 2] hold the chosen answer and then the rejected one."""
    dpo = config.dpo
    token_log_probs = model(forest)
    is_answer = forest.values.get("is_answer", torch.ones_like(token_log_probs))  # ORPO's targets include the prompt
    log_probs = forest.sum_by_answer(token_log_probs * is_answer)
    lengths = forest.sum_by_answer(is_answer).clamp(min=1e-6)

    scores = log_probs / lengths if reference is None else log_probs - reference[forest.samples.clamp(min=0)]
    chosen, rejected = (dpo.beta * scores).unbind(1)
    margin = chosen - rejected
    if dpo.loss == "ipo":
        chosen_per_token, rejected_per_token = (scores / lengths).unbind(1)
        loss = (chosen_per_token - rejected_per_token - 1 / (2 * dpo.beta)).square()
    elif dpo.loss == "orpo":
        log_odds = scores - torch.log(-scores.clamp(max=-1e-12).expm1())
        counts = forest.sum_by_answer(torch.ones_like(token_log_probs)).clamp(min=1e-6)
        token_loss = -(forest.sum_by_answer(token_log_probs) / counts)[:, 0]
        loss = token_loss - dpo.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    else:
        lead = margin - dpo.simpo_margin if dpo.loss == "simpo" else margin
        loss = -torch.lerp(logsigmoid(lead), logsigmoid(-lead), dpo.label_smoothing)
    loss = loss - dpo.sft_weight * (log_probs / lengths)[:, 0]

    values = {
        "loss": loss,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "margin": margin,
        "accuracy": margin > 0,
    }
    is_pair = forest.samples >= 0  # the rest is padding
    return {name: torch.where(is_pair, value.float(), 0).sum() for name, value in values.items()}


def main(config: DPOConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()

        # Computed once and kept with the run, so that no second model stays in memory.
        reference = reference_log_probs(run, model, config.dpo.reference) if config.dpo.has_reference else None
        objective = partial(preference_loss, config=config, reference=reference)

        trainer = Trainer(run, model, objective, per="sample")
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
