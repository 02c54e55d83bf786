"""Scores whole chats with a reward model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchtune_neuron.data.encoding.placing import place_images
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.forest.sample import before_padding
from torchtune_neuron.generation.answering import Prompt, on_device
from torchtune_neuron.generation.forests import prompt_sample
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.modules import TargetLogits
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.template import Message
from torchtune_neuron.utils.errors import UserError


def require_vision(reward_models: Iterable[str]) -> None:
    """Refuses a reward model that takes no images. It loads no weights."""
    for name in reward_models:
        saved = SavedModel(name)
        try:
            saved.with_vision()
        except UserError as error:
            raise UserError(f"The prompts have images, which the reward model {name} cannot see. {error}") from None


def encode_scored(
    loaded: LoadedModel, chat_format: ChatFormat, chat: Sequence[Message], tools: list[Any] | None = None
) -> Prompt:
    """Tokenizes a chat up to the token whose output is its score. Its images must have been loaded."""
    padding = loaded.model.architecture.hf_config.get("pad_token_id")
    ids = before_padding(chat_format.tokenizer.encode(chat_format.render(chat, tools)), padding)
    return Prompt(ids, place_images(ids, chat_format.images_of(chat), chat_format))


@torch.no_grad()
def reward_scores(loaded: LoadedModel, chats: Sequence[Prompt]) -> list[float]:
    samples, scores = [prompt_sample(index, *chat) for index, chat in enumerate(chats)], [0.0] * len(chats)
    for part in filter(None, cut_into_passes(samples, TOKENS_PER_PASS) if samples else ()):
        forest = on_device(loaded, part)
        values = forest.sum_by_answer(loaded.model(forest, TargetLogits.scores))[:, 0].tolist()
        for sample, value in zip(part, values, strict=True):
            scores[sample.index] = value
    return scores
