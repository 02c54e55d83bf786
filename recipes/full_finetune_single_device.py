"""Finetune on one device: all weights, or adapters if the config has a `lora` section.

    tune run full_finetune_single_device model=HuggingFaceTB/SmolLM2-135M-Instruct dataset=chats.jsonl

To edit this recipe, copy it with `tune cp full_finetune_single_device mine.py`, then start it with `tune run mine.py`.
"""

from torchtune_neuron.config import Config
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: Config) -> None:
    # Entering a Run tokenizes the data, plans memory, and checks the output folder, all before any weights load.
    with Run(config) as run:
        model = run.build_model()  # on the meta device, where it takes no memory
        run.place(model)  # allocates the parameters on the device
        run.load_weights(model)  # from the checkpoint, when resuming
        model.tie_weights()

        # A step is one optimizer update. Its samples are split into as few passes (micro-batches) as fit in memory.
        # A pass is a "forest": its sequences are merged into prefix trees, so that a shared prefix is computed once.
        # Between steps, the trainer logs, validates and saves.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
