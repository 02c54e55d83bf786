"""Distill a frozen teacher into a student, with full finetuning or LoRA.

    tune run distill model=Qwen/Qwen2.5-0.5B-Instruct distill.teacher=Qwen/Qwen2.5-7B-Instruct dataset=chats.jsonl

The student learns on the dataset's answers, or with `distill.on_policy=true` on answers that it samples itself (Agarwal
et al. 2024). Both models read the same batch. To save memory, their logits are computed for one chunk of target tokens
at a time.
"""

from functools import partial

from torch import Tensor

from torchtune_neuron.config import DistillConfig
from torchtune_neuron.data import Forest
from torchtune_neuron.modules import Chunk, TargetLogits, TransformerDecoder
from torchtune_neuron.training import Run, StudentRollouts, Trainer, launch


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


def reverse_kl(
    model: TransformerDecoder, forest: Forest, teacher: TransformerDecoder, config: DistillConfig
) -> dict[str, Tensor]:
    """Returns KL(student || teacher) over the whole vocabulary, summed over the target tokens."""
    temperature = config.distill.temperature
    teacher_logits: TargetLogits = teacher(forest, lambda logits: logits).at_temperature(temperature)
    vocab_size = min(model.architecture.vocab_size, teacher.architecture.vocab_size)

    def per_target(chunk: Chunk) -> dict[str, Tensor]:
        logits = chunk.logits[:, :vocab_size]
        # Detaching saves memory and is exact: the gradient through the log-ratio is that of sum(probs), which is 0.
        log_ratio = logits.detach().log_softmax(-1) - teacher_logits.at(chunk.place)[:, :vocab_size].log_softmax(-1)
        kl = (logits.softmax(-1) * log_ratio).sum(-1)
        return {"loss": kl, "kl": kl}

    return model(forest, lambda logits: logits.at_temperature(temperature).sum(per_target))


def main(config: DistillConfig) -> None:
    with Run(config) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        loss = reverse_kl if config.distill.on_policy else distillation_loss
        objective = partial(loss, teacher=run.load_teacher(), config=config)
        rollouts = StudentRollouts(run, objective) if config.distill.on_policy else None

        trainer = Trainer(run, model, objective, validate=rollouts.validate if rollouts else None)
        for step in trainer.steps():
            samples = rollouts.sample(trainer.engine, step) if rollouts else None  # None: the dataset's own
            for forest in step.passes(samples):
                step.backward(objective(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
