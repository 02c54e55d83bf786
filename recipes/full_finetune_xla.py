"""Finetune on torch_xla, with full finetuning or LoRA. The saved model loads without XLA.

    tune run full_finetune_xla --config llama3_2_1b                        # TPU: one process, using SPMD
    tune run --nproc_per_node 32 full_finetune_xla --config llama3_2_1b    # Trn1: one process per core

Trn2 and Trn3 do not need XLA: run the other recipes there, on the native `neuron` device.
"""

from torchtune_neuron.config import XLAConfig
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: XLAConfig) -> None:
    # Entering a Run also picks one shape to pad every pass (micro-batch) to, so that nothing is recompiled.
    with Run(config) as run:
        model = run.build_model()
        run.place(model)  # moving or sharding a model unties its shared parameters, so they are tied below
        run.load_weights(model)
        model.tie_weights()

        # XLA compiles a pass as one program and the update as another, which `backward` and `update` launch.
        # The host waits for the device only when it logs, so raise log_every_n_steps to let it run further ahead.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
