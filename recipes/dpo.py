"""Train on preference pairs with DPO, IPO, SimPO or ORPO, on one device or many.

    tune run dpo model=runs/sft/final dataset=pairs.jsonl

The losses come from Rafailov et al. 2023 (DPO), Azar et al. 2023 (IPO), Meng et al. 2024 (SimPO) and Hong et al. 2024
(ORPO). The two answers of a pair share their prompt, which is computed once. Add a `lora` section to train adapters.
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
    """Returns the loss and its metrics, each summed over the pairs of one pass.

    In a tensor of shape [pairs, 2], column 0 is the chosen answer and column 1 is the rejected one.
    """
    dpo = config.dpo
    token_log_probs = model(forest)
    # ORPO also trains on the prompt, so it marks which target tokens belong to an answer.
    is_answer = forest.values.get("is_answer", torch.ones_like(token_log_probs))
    log_probs = forest.sum_by_answer(token_log_probs * is_answer)  # [pairs, 2]
    lengths = forest.sum_by_answer(is_answer).clamp(min=1e-6)

    # SimPO and ORPO have no reference model, and score an answer by its mean log-probability.
    scores = log_probs / lengths if reference is None else log_probs - reference[forest.samples.clamp(min=0)]
    chosen, rejected = (dpo.beta * scores).unbind(1)
    margin = chosen - rejected

    if dpo.loss == "ipo":
        chosen_per_token, rejected_per_token = (scores / lengths).unbind(1)
        loss = (chosen_per_token - rejected_per_token - 1 / (2 * dpo.beta)).square()
    elif dpo.loss == "orpo":
        log_odds = scores - torch.log(-scores.clamp(max=-1e-12).expm1())
        target_counts = forest.sum_by_answer(torch.ones_like(token_log_probs)).clamp(min=1e-6)
        token_loss = -(forest.sum_by_answer(token_log_probs) / target_counts)[:, 0]
        loss = token_loss - dpo.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    else:  # DPO or SimPO
        logit = margin - dpo.simpo_margin if dpo.loss == "simpo" else margin
        loss = -torch.lerp(logsigmoid(logit), logsigmoid(-logit), dpo.label_smoothing)

    # Optionally add a supervised loss on the chosen answer.
    loss = loss - dpo.sft_weight * (log_probs / lengths)[:, 0]

    values = {
        "loss": loss,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "margin": margin,
        "accuracy": margin > 0,
    }
    is_pair = forest.samples >= 0  # the other entries are padding
    return {name: torch.where(is_pair, value.float(), 0).sum() for name, value in values.items()}


def main(config: DPOConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()

        # The reference log-probabilities are computed once and saved with the run, so no second model stays in memory.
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
