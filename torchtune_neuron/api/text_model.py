"""`load`: what `tune generate` does, from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torchtune_neuron.api.row_prompts import prompts_of_rows
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.config.typed import Count, Natural, NonNegative, Share, structure
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.image_loader import ImageLoader
from torchtune_neuron.data.shapes.prompts import read_prompt
from torchtune_neuron.data.shapes.tools import read_tools
from torchtune_neuron.exporting.opening import open_model
from torchtune_neuron.generation.answering import Prompt as Encoded
from torchtune_neuron.generation.answering import complete, encode_prompt, text_of
from torchtune_neuron.generation.classifying import classify, label_tokens, ranked, require_room
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.reward_scores import encode_scored, reward_scores
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.tokenizers.image_parts import sources_of
from torchtune_neuron.utils.errors import UserError

Prompt = str | Sequence[dict[str, Any]]


class TextModel:
    """A model on one device, with its tokenizer and chat template."""

    def __init__(self, loaded: LoadedModel, prompting: Prompting | None = None) -> None:
        self._loaded, self._prompting = loaded, prompting or Prompting()

    @property
    def labels(self) -> list[str]:
        """The class labels of training. It is empty if the model was not trained on labels."""
        return list(self._loaded.labels)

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
        limit, loaded = structure(max_new_tokens, Count, "max_new_tokens"), self._language_model()
        listed, loader, encoded = _listed(prompts), ImageLoader(), []
        for number, (prompt, own) in enumerate(zip(listed, _images_of_each(images, len(listed)), strict=True)):
            with _naming(f"Prompt {number}"):
                is_raw = raw and isinstance(prompt, str)
                if is_raw and own:
                    raise BadRow("an image needs the chat template, so it cannot be combined with raw=True")
                given = prompt if is_raw else read_prompt(_plain(prompt), own, loader)
                encoded.append(encode_prompt(loaded, given, read_tools(tools), system))
        ids, placed = [prompt.ids for prompt in encoded], [prompt.images for prompt in encoded]
        completions = complete(loaded, ids, [limit] * len(ids), sampling, images=placed)
        return [
            text_of(loaded, completion.tokens, raw=raw and isinstance(prompt, str))
            for prompt, completion in zip(listed, completions, strict=True)
        ]

    def classify(
        self,
        texts: Iterable[Prompt | Mapping[str, Any]] | Prompt,
        labels: Sequence[str] | None = None,
        *,
        images: Any = None,
        system: str | None = None,
    ) -> list[dict[str, float]]:
        """Returns, for each text, the probability of each label as its whole answer, with the likeliest first.

        A text is a question or a list of messages. `texts` may instead be rows, which are read as in training.
        `labels` defaults to those of training. `images` and `system` are as in `generate`.
        """
        loaded = self._language_model()
        tokens = label_tokens(loaded.chat_format, loaded.labels, labels, "labels=[...]")
        texts = list(texts) if isinstance(texts, Iterator) else texts
        if (rows := _as_rows(texts)) is None:
            listed, loader = _listed(texts), ImageLoader()
            pairs = zip(listed, _images_of_each(images, len(listed)), strict=True)
            chats = (read_prompt(_plain(text), own, loader) for text, own in pairs)
            encoded: Iterator[Encoded] = (encode_prompt(loaded, _unanswered(chat), system=system) for chat in chats)
        elif images is None:
            encoded = prompts_of_rows(loaded, self._prompting, rows, system)
        else:
            raise UserError("images= is for questions and chats. Give rows an 'image' or 'images' column.")
        prompts: list[Encoded] = []
        while True:
            with _naming(f"Text {len(prompts)}"):
                if (prompt := next(encoded, None)) is None:
                    break
                require_room(loaded, prompt, tokens)
            prompts.append(prompt)
        return [ranked(tokens, probabilities) for probabilities in classify(loaded, prompts, tokens)]

    def score(
        self,
        prompts: Sequence[Prompt] | Prompt,
        answers: Sequence[str] | str | None = None,
        *,
        images: Any = None,
        system: str | None = None,
        tools: list[Any] | None = None,
    ) -> list[float]:
        """Returns a reward model's score for each answer to its prompt, or for each whole chat if there are no answers.

        A single prompt may have many answers. The other arguments are as in `generate`.
        """
        loaded, listed, loader, encoded = self._loaded, _listed(prompts), ImageLoader(), []
        if loaded.model.architecture.head.writes_text:
            raise UserError("score needs a reward model, and this is a language model. Use generate or classify.")
        asked = list(zip(listed, _images_of_each(images, len(listed)), strict=True))
        given = [None] * len(asked) if answers is None else list(answers) if _holds_several(answers) else [answers]
        if len(asked) not in (1, len(given)):
            raise UserError(f"There are {len(asked)} prompts, but {len(given)} answers. Give one for each prompt.")
        chat_format = loaded.chat_format if system is None else loaded.chat_format.with_defaults(system)
        context = loaded.model.architecture.max_seq_len
        for number, answer in enumerate(given):
            with _naming(f"Chat {number}"):
                prompt, own = asked[number % len(asked)]
                chat = read_prompt(_plain(prompt), own, loader)
                if answers is not None:
                    chat = [*_unanswered(chat), {"role": "assistant", "content": structure(answer, str, "The answer")}]
                if chat[-1]["role"] != "assistant":
                    raise BadRow("it has no answer to score. Give answers, or chats that end with an assistant message")
                if sources_of(chat) and loaded.model.vision is None:
                    raise BadRow(loaded.image_refusal)
                encoded.append(encode_scored(loaded, chat_format, chat, read_tools(tools)))
                if (length := len(encoded[-1].ids)) > context:
                    raise BadRow(f"it has {length:,} tokens, but this model takes {context:,}")
        return reward_scores(loaded, encoded)

    def _language_model(self) -> LoadedModel:
        if not (head := self._loaded.model.architecture.head).writes_text:
            raise UserError(f"This is {head.description}, and writes no text. Use score.")
        return self._loaded


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Says which of several inputs a problem is about."""
    try:
        yield
    except (BadRow, UserError) as problem:
        raise UserError(f"{place}: {str(problem).rstrip('.')}.") from None


def _unanswered(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if chat[-1]["role"] == "assistant":
        raise BadRow("it already ends with an answer. Remove that message")
    return chat


def _is_table(value: Any) -> bool:
    return hasattr(value, "columns") or hasattr(value, "column_names")


def _as_rows(texts: Any) -> Any:
    """Returns the rows, if `texts` is a table, one row or a list of rows. A message is not a row."""
    if _is_table(texts):
        return texts
    listed = [texts] if isinstance(texts, Mapping) else list(texts) if _holds_several(texts) else []
    if not (listed and all(isinstance(each, Mapping) for each in listed)):
        return None
    return None if any(keys <= listed[0].keys() for keys in ({"role", "content"}, {"from", "value"})) else listed


def _listed(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given one prompt or several."""
    if _is_table(prompts):  # iterating a table yields names or rows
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
    saved = saved_model(model, base_model, "load")
    return TextModel(saved.load(device, dtype, scores=not saved.writes_text, images=True), saved.prompting)


def saved_model(model: Any, base_model: Any, caller: str) -> SavedModel:
    for name in (model, base_model or ""):
        if not isinstance(name, str | os.PathLike):
            raise UserError(f"{caller} takes a Hub id or a folder, not {name!r}.")
    return open_model(os.fspath(model), base_model and os.fspath(base_model))
