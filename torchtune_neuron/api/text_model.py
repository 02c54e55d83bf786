"""`load`: what `tune generate` does, from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torchtune_neuron.config.typed import Count, Natural, NonNegative, Share, structure
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.image_loader import ImageLoader
from torchtune_neuron.data.shapes.prompts import read_prompt
from torchtune_neuron.data.shapes.tools import read_tools
from torchtune_neuron.generation.answering import complete, encode_prompt, text_of
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.utils.errors import UserError

Prompt = str | Sequence[dict[str, Any]]


class TextModel:
    """A model on one device, with its tokenizer and chat template."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        *,
        images: Any = None,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        system: str | None = None,
        tools: list[Any] | None = None,
        raw: bool = False,
    ) -> list[str]:
        """Returns an answer for each prompt. A prompt is text or a list of messages. A temperature of 0 is greedy.

        `system` defaults to the system prompt used in training. `raw` continues the text without a chat template.

        An image is a path, bytes or a Pillow image. `images` is one image for every prompt, a list of them for a single
        prompt, or a list with an entry for each prompt: an image, a list of images, or None.
        """
        sampling = Sampling(
            temperature=structure(temperature, NonNegative, "temperature"),
            top_k=structure(top_k, Count | None, "top_k"),
            top_p=structure(top_p, Share, "top_p"),
            seed=structure(seed, Natural | None, "seed"),
        )
        limit, loaded = structure(max_new_tokens, Count, "max_new_tokens"), self._loaded
        listed, loader, encoded = _listed(prompts), ImageLoader(), []
        for number, (prompt, own) in enumerate(zip(listed, _images_of_each(images, len(listed)), strict=True)):
            try:
                is_raw = raw and isinstance(prompt, str)
                if is_raw and own:
                    raise BadRow("an image needs the chat template, so it cannot be combined with raw=True")
                given = prompt if is_raw else read_prompt(_plain(prompt), own, loader)
                encoded.append(encode_prompt(loaded, given, read_tools(tools), system))
            except (BadRow, UserError) as problem:
                raise UserError(f"Prompt {number}: {str(problem).rstrip('.')}.") from None
        ids, placed = [prompt.ids for prompt in encoded], [prompt.images for prompt in encoded]
        completions = complete(loaded, ids, [limit] * len(ids), sampling, images=placed)
        return [text_of(loaded, completion.tokens) for completion in completions]


def _listed(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given one prompt or several."""
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):  # iterating a table yields names or rows
        names = list(getattr(prompts, "column_names", None) or prompts.columns)
        raise UserError(f"prompts is a table with the columns {names}. Pass the column that contains the prompts.")
    if not hasattr(prompts, "__iter__") or isinstance(prompts, bytes | set | frozenset):
        raise UserError(f"prompts must be a list of texts or of chats, not {type(prompts).__name__}.")
    listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Mapping) else listed


def _plain(prompt: Any) -> Any:
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt  # pandas stores a list as an array


def _images_of_each(images: Any, prompts: int) -> list[list[Any]]:
    if not _holds_several(images):
        return [_as_images(images)] * prompts
    entries = list(images)
    if len(entries) == prompts:
        return list(map(_as_images, entries))
    if prompts == 1 or not entries:
        return [entries] * prompts
    raise UserError(
        f"There are {prompts} prompts, but images has {len(entries)} entries. Give one for each prompt: an image, "
        "a list of images, or None."
    )


def _as_images(entry: Any) -> list[Any]:
    if _holds_several(entry):
        return list(entry)
    return [] if entry is None else [entry]


def _holds_several(value: Any) -> bool:
    """Whether this is a list or a column. An array of pixels is not, and is refused later as one image."""
    is_iterable = hasattr(value, "__iter__") and getattr(value, "ndim", 1) == 1
    return is_iterable and not isinstance(value, str | bytes | Mapping | set | frozenset)


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    dtype: str = "auto",
    base_model: str | os.PathLike[str] | None = None,
) -> TextModel:
    """Loads a Hub id, a `Result`, or the folder of a model, an adapter or a run. Invalid input raises `UserError`.

    `base_model` says where an adapter's base model is, if it has moved.
    """
    return TextModel(saved_model(model, base_model, "load").load(device, dtype, images=True))


def saved_model(model: Any, base_model: Any, caller: str) -> SavedModel:
    for name in (model, base_model or ""):
        if not isinstance(name, str | os.PathLike):
            raise UserError(f"{caller} takes a Hub id or a folder, not {name!r}.")
    return SavedModel(os.fspath(model), base_model=base_model and os.fspath(base_model))
