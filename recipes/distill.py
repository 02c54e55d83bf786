"""Distill a frozen teacher into a student, with full finetuning or LoRA.

    tune run distill model=Qwen/Qwen2.5-0.5B-Instruct distill.teacher=Qwen/Qwen2.5-7B-Instruct dataset=chats.jsonl

Both models read the same batch. To save memory, their logits are computed for one chunk of target tokens at a time.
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
    """Mixes the forward KL divergence from the teacher with cross-entropy, summed over the target tokens."""
    ratio, temperature = config.distill.ratio, config.distill.temperature
    teacher_logits: TargetLogits = teacher(forest, lambda logits: logits)  # lazy: `at` computes one chunk
    # Models of one family can pad their embeddings to different sizes. The extra entries are not real tokens.
    vocab_size = min(model.architecture.vocab_size, teacher.architecture.vocab_size)

    def softened(logits: Tensor) -> Tensor:
        return (logits[:, :vocab_size] / temperature).log_softmax(-1)

    def per_target(chunk: Chunk) -> dict[str, Tensor]:
        student_log_probs = softened(chunk.logits)
        teacher_log_probs = softened(teacher_logits.at(chunk.place))
        # Scaling by temperature**2 keeps the gradient's size independent of the temperature (Hinton et al. 2015).
        kl = (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(-1) * temperature**2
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
