"""Supervised finetuning, of all weights or with LoRA, on whatever devices there are.

    tune run sft model=HuggingFaceTB/SmolLM2-135M-Instruct dataset=chats.jsonl
    tune run --nnodes 2 --nproc_per_node 8 --rdzv_endpoint HOST:29500 sft --config llama3_1_70b

The `parallel` keys choose how the model is split. By default, everything is sharded over all devices. The losses are
the same as on one device. Add a `lora` section to train adapters.
"""

from torchtune_neuron.config import DistributedConfig
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: DistributedConfig) -> None:
    # Entering a Run starts the process group, tokenizes the data, plans memory, and checks the output folder.
    with Run(config) as run:
        model = run.build_model()  # on the meta device, where it takes no memory
        run.place(model)  # tensor parallelism, then FSDP2
        run.load_weights(model)  # each rank reads only its own shards
        model.tie_weights()

        # A step is one optimizer update, and a pass is one micro-batch, whose sequences are merged into a "forest" of
        # prefix trees. Every rank gets the same number of passes. Between steps, the trainer logs, validates and saves.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
