"""Generates with a loaded model: from prompts to tokens and text."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.data.encoding.placing import encode_with_images
from torchtune_neuron.forest import Forest, Sample, TokenSequence
from torchtune_neuron.forest.sample import PlacedImage
from torchtune_neuron.generation.forests import host_forest, to_device
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.generation.sampler import Completion, Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.tokenizers.image_parts import sources_of
from torchtune_neuron.tokenizers.template import Message
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed


class Prompt(NamedTuple):
    ids: list[int]
    images: tuple[PlacedImage, ...] = ()


def on_device(loaded: LoadedModel, samples: Sequence[Sample]) -> Forest:
    require_known_tokens(loaded, [sequence.tokens for sample in samples for sequence in sample.sequences])
    return to_device(host_forest(samples, loaded.backend), loaded.model, loaded.backend)


def encode_prompt(
    loaded: LoadedModel, prompt: str | list[Message], tools: list[Any] | None = None, system: str | None = None
) -> Prompt:
    """Tokenizes a chat up to the start of the answer, or a plain text to be continued.

    `system` replaces the model's default system prompt, and "" removes it. A chat's images must have been loaded, as
    `read_prompt` does.
    """
    chat_format = loaded.chat_format if system is None else loaded.chat_format.with_defaults(system)
    tokenizer, context = chat_format.tokenizer, loaded.model.architecture.max_seq_len
    if isinstance(prompt, str):
        encoded = Prompt(tokenizer.encode((tokenizer.named_tokens["bos_token"] if tokenizer.adds_bos else "") + prompt))
    elif sources_of(prompt) and loaded.model.vision is None:
        raise UserError(loaded.image_refusal)
    else:
        encoded = Prompt(*encode_with_images(chat_format, prompt, tools))
    if not 0 < (length := len(encoded.ids)) < context:
        in_images = sum(each.image.tokens for each in encoded.images)
        advice = f" Its images take {in_images:,} of them, so give fewer or smaller images." if in_images else ""
        raise UserError(
            f"The prompt has {length:,} tokens, but this model needs between 1 and {context - 1:,}.{advice}"
        )
    return encoded


def complete(
    loaded: LoadedModel,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    sampling: Sampling = Sampling(),  # noqa: B008
    on_end: Callable[[], object] = lambda: None,
    stop_strings: Sequence[Sequence[str]] | None = None,
    images: Sequence[tuple[PlacedImage, ...]] | None = None,
) -> list[Completion]:
    """Completes each prompt until a stop token, one of its stop strings, its limit or the model's context length."""
    requests = _requests(loaded, prompts, limits, sampling, images)
    if stop_strings is not None:
        requests = [request._replace(stop_strings=own) for request, own in zip(requests, stop_strings, strict=True)]
    results = sampler_for(loaded).complete(requests, on_end)
    return [completion for (completion,) in results]


def complete_groups(
    loaded: LoadedModel,
    prompts: Sequence[TokenSequence],
    limit: int,
    count: int,
    sampling: Sampling,
    on_end: Callable[[], object],
) -> list[list[Completion]]:
    """Returns `count` completions of each prompt, which share its cache. The first is the one that `complete` gives."""
    ids, images = [prompt.inputs.tolist() for prompt in prompts], [prompt.images for prompt in prompts]
    requests = []
    for request in _requests(loaded, ids, [limit] * len(prompts), sampling, images):
        (first,) = request.seeds
        requests.append(request._replace(seeds=[first, *(derive_seed(first, member) for member in range(1, count))]))
    return sampler_for(loaded).complete(requests, on_end)


def text_of(loaded: LoadedModel, tokens: Sequence[int], *, raw: bool = False) -> str:
    """Decodes a completion. If it is `raw`, it continues a text, and white space at its start is its own."""
    text = loaded.chat_format.tokenizer.decode([token for token in tokens if token not in loaded.stop_tokens])
    return text if raw else text.removeprefix(loaded.chat_format.space_before_answer)


def stream_answer(
    loaded: LoadedModel, prompt: Prompt, limit: int, sampling: Sampling, *, raw: bool = False
) -> Iterator[str]:
    """Yields the answer's text in pieces, as it is generated."""
    tokens, shown = [], 0
    for token in sampler_for(loaded).stream(_requests(loaded, [prompt.ids], [limit], sampling, [prompt.images])):
        tokens.append(token.id)
        if not (text := text_of(loaded, tokens, raw=raw)).endswith("\ufffd"):  # the mark of an incomplete character
            yield text[shown:]
            shown = len(text)
    yield text_of(loaded, tokens, raw=raw)[shown:]


def sampler_for(loaded: LoadedModel) -> Sampler:
    """Returns a sampler whose caches may use half of the memory that the weights leave free."""
    model, backend, tokenizer = loaded.model, loaded.backend, loaded.chat_format.tokenizer
    free = (backend.memory() or 0) - backend.reserved_bytes - sum(weight.nbytes for weight in model.parameters())
    return Sampler(SamplingModel(model, backend, loaded.stop_tokens, tokenizer.vocab_size, tokenizer.decode), free // 2)


def _requests(
    loaded: LoadedModel,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    sampling: Sampling,
    images: Sequence[tuple[PlacedImage, ...]] | None = None,
) -> list[Request]:
    """Builds a request for each prompt.

    A prompt's seed is derived from its own tokens and images, so other prompts do not affect its answer. Each repeat of
    a prompt gets a different seed.
    """
    require_known_tokens(loaded, prompts)
    seed, context = (
        secrets.randbits(63) if sampling.seed is None else sampling.seed,
        loaded.model.architecture.max_seq_len,
    )
    requests, seen = [], Counter[int]()
    for prompt, limit, placed in zip(prompts, limits, images or [()] * len(prompts), strict=True):
        own = derive_seed(seed, np.asarray(prompt, np.int32).tobytes(), *(each.image.key for each in placed))
        seen[own] += 1
        seeds = [derive_seed(own, seen[own])]
        requests.append(Request(prompt, min(limit, context - len(prompt)), seeds, sampling, images=placed))
    return requests


def require_known_tokens(loaded: LoadedModel, sequences: Sequence[Any]) -> None:
    largest = max((int(np.max(ids, initial=0)) for ids in sequences), default=0)
    if largest >= loaded.model.architecture.vocab_size:
        text = loaded.chat_format.tokenizer.decode([largest])
        raise UserError(f"The text has the token {text}, which is not in the model's vocabulary.")
