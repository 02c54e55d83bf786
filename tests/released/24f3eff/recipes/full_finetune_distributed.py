"""Finetune on every local device, or with torchrun's flags on several nodes. The losses equal one device's.

    tune run full_finetune_distributed --config gemma_2b
    tune run --nnodes 2 --nproc_per_node 8 --rdzv_endpoint HOST:29500 full_finetune_distributed --config llama3_1_70b

The `parallel` keys choose the layout. Without them, everything is sharded over all devices.
"""

from torchtune_neuron.config import DistributedConfig
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: DistributedConfig) -> None:
    # Entering a run joins the processes, tokenizes the data, plans memory, and checks the output folder.
    with Run(config) as run:
        model = run.build_model()  # on the meta device, where it takes no memory
        run.place(model)  # tensor parallelism, then FSDP2
        run.load_weights(model)  # each rank reads only its own slices
        model.tie_weights()

        # Every rank gets the same number of passes, so none can wait for another forever.
        # Between steps the trainer logs, validates and saves.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
