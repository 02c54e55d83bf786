"""Finetune on torch_xla, all weights or LoRA, into a folder that loads without XLA.

    tune run full_finetune_xla --config llama3_2_1b                        # a TPU: one process, by SPMD
    tune run --nproc_per_node 32 full_finetune_xla --config llama3_2_1b    # Trn1: a process for each core

Trn2 and Trn3 need no XLA. They run the other recipes, on the native `neuron` device.
"""

from torchtune_neuron.config import XLAConfig
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: XLAConfig) -> None:
    # Entering a run also picks the one shape that all passes are padded to, so that nothing compiles twice.
    with Run(config) as run:
        model = run.build_model()
        run.place(model)  # moves and shards it, either of which would untie a shared parameter
        run.load_weights(model)
        model.tie_weights()

        # XLA records a pass as one program and the update as another. `backward` and `update` each start theirs,
        # and the host waits for the device only to log: raise log_every_n_steps to let it run ahead.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
