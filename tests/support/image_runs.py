"""Rows with images, and transformers training on them one sample at a time."""

import functools
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.running import their_model
from tests.support.vision_models import hf_inputs, hf_processor, image_chat, picture, write_vision_model

LR, BATCH = 0.05, 4
PLAIN_SGD = {
    "optimizer": {"_component_": "torch.optim.SGD", "lr": LR},
    "clip_grad_norm": None,
    "lr_scheduler": "constant",
    "lr_scheduler.warmup_steps": 0,
    "shuffle": False,
    "global_batch_size": BATCH,
    "epochs": 1,
}
SIZES = [(37, 26), (37, 26), (20, 45)]  # the first two have the same token ids


class Row(NamedTuple):
    images: tuple[int, ...]  # indices into SIZES
    question: str
    answer: str
    system: str | None = None

    def messages(self, *, answered=True):
        system = [{"role": "system", "content": [{"type": "text", "text": self.system}]}] if self.system else []
        return system + image_chat(self.question, self.answer if answered else None, len(self.images))

    def files(self):
        return [f"{index}.png" for index in self.images]


# Three steps. On two ranks, one rank has no image in the second step, and neither has one in the third.
ROWS = [
    Row((0,), "what is it", "a cat"),
    Row((0,), "where is it", "on the mat"),
    Row((1,), "what is it", "a dog"),
    Row((0,), "what is it", "one cat", system="be brief"),
    Row((2, 1), "which is it", "the first"),
    *(Row((), f"and {word} then", f"no {word}") for word in tiny.WORDS[:7]),
]


@functools.cache
def _written(root, family, changes):
    folder = root / f"vision-{family}-{abs(hash(changes))}"
    write_vision_model(folder, family, **dict(changes))
    if family == "gemma4":
        _soften_attention(folder)
    return folder


def _soften_attention(folder):
    """Scales the queries down, as Gemma 4 does not scale its scores.

    With random norms, training is so sensitive that transformers' own fp32 and fp64 runs end 7e-4 apart.
    """
    weights = load_file(file := folder / "model.safetensors")
    softened = {name: weight / 4 for name, weight in weights.items() if name.endswith("q_norm.weight")}
    save_file(weights | softened, file, {"format": "pt"})


def vision_folder(tmp_path_factory, family, **changes):
    """Writes a family's tiny model once. Tests must not change it."""
    return _written(tmp_path_factory.getbasetemp(), family, tuple(changes.items()))


def write_image_rows(folder, rows=ROWS, as_record=lambda row: {"messages": row.messages()}):
    folder.mkdir(exist_ok=True)
    for index, size in enumerate(SIZES):
        picture(index, *size).save(folder / f"{index}.png")
    return tiny.write_rows(folder / "rows.jsonl", [as_record(row) | {"images": row.files()} for row in rows])


def is_tower(name):
    """Whether a parameter of transformers' model belongs to the vision tower, and not to the projector or the text."""
    is_projector = "merger" in name or "embedding_projection" in name
    return bool(re.search(r"\.(vision_model|vision_tower|visual|embed_vision)\.", name)) and not is_projector


class Peer:
    """transformers' model and processor."""

    def __init__(self, folder, *, train_tower=False):
        self.model, self.processor = their_model(folder), hf_processor(folder)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(train_tower or not is_tower(name))

    def logits(self, row):
        """Returns the logits that predict the answer and its end token, and those tokens."""
        images = [picture(index, *SIZES[index]) for index in row.images]
        inputs = hf_inputs(self.processor, row.messages(), images)
        start = hf_inputs(self.processor, row.messages(answered=False), images, True)["input_ids"].shape[1]
        return self.model(**inputs).logits[0, start - 1 : -2], inputs["input_ids"][0, start:-1]

    def log_probs(self, row):
        logits, tokens = self.logits(row)
        return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    def token_loss(self, rows):
        return -torch.cat([self.log_probs(row) for row in rows]).mean()

    def train(self, rows=ROWS, loss_of=None):
        """Takes the steps of `PLAIN_SGD`, and returns their losses."""
        optimizer, losses = torch.optim.SGD(self.model.parameters(), LR), []
        for start in range(0, len(rows), BATCH):
            loss = (loss_of or self.token_loss)(rows[start : start + BATCH])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def assert_weights(self, folder, tolerance=2e-5):
        torch.testing.assert_close(their_model(folder).state_dict(), self.model.state_dict(), atol=tolerance, rtol=0)
