"""Train a student, all weights or LoRA, on the data and on a frozen teacher's view of it.

    tune run distill model=Qwen/Qwen2.5-0.5B-Instruct distill.teacher=Qwen/Qwen2.5-7B-Instruct dataset=chats.jsonl

Both models read the same forest, and their logits exist for one chunk of targets at a time.
"""

from functools import partial

from torch import Tensor

from torchtune_neuron.config import DistillConfig
from torchtune_neuron.data import Forest
from torchtune_neuron.modules import Chunk, TargetLogits, TransformerDecoder
from torchtune_neuron.training import Run, Trainer, launch


def distillation_loss(
    model: TransformerDecoder, forest: Forest, teacher: TransformerDecoder, config: DistillConfig
) -> dict[str, Tensor]:
    """Forward KL from the teacher, mixed with the token loss, and summed over the targets."""
    ratio, temperature = config.distill.ratio, config.distill.temperature
    taught: TargetLogits = teacher(forest, lambda logits: logits)
    # Sizes of one family pad their tables differently. The rows past the shorter one belong to no token.
    shared = min(model.architecture.vocab_size, teacher.architecture.vocab_size)

    def per_target(chunk: Chunk) -> dict[str, Tensor]:
        ours, theirs = (
            (each[:, :shared] / temperature).log_softmax(-1) for each in (chunk.logits, taught.at(chunk.place))
        )
        # The square keeps the gradient's size independent of the temperature (Hinton et al. 2015).
        kl = (theirs.exp() * (theirs - ours)).sum(-1) * temperature**2
        token_loss = chunk.logits.logsumexp(-1) - chunk.logits.gather(1, chunk.tokens[:, None])[:, 0]
        return {"loss": ratio * kl + (1 - ratio) * token_loss, "kl": kl, "token_loss": token_loss}

    return model(forest, lambda logits: logits.sum(per_target))


def main(config: DistillConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        objective = partial(distillation_loss, teacher=run.load_teacher(), config=config)

        trainer = Trainer(run, model, objective)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
