"""Finetune on one device: all weights, or adapters if the config has a `lora` section.

    tune run full_finetune_single_device model=HuggingFaceTB/SmolLM2-135M-Instruct dataset=chats.jsonl

To change it, make a copy with `tune cp full_finetune_single_device mine.py`, and `tune run mine.py`.
"""

from torchtune_neuron.config import Config
from torchtune_neuron.training import Run, Trainer, launch, token_loss


def main(config: Config) -> None:
    # Entering a run reads and tokenizes the data, plans memory, and checks the output folder. No weights yet.
    with Run(config) as run:
        model = run.build_model()  # on the meta device, where it takes no memory
        run.place(model)
        run.load_weights(model)  # the checkpoint's, when resuming
        model.tie_weights()

        # A step's samples are merged into prefix trees, and cut into as few passes as fit in memory.
        # Between steps the trainer logs, validates and saves.
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()


if __name__ == "__main__":
    launch(main)
