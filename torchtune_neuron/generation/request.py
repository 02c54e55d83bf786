"""What goes into the sampler, and what comes out of it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest.sample import PlacedImage, keys_of
from torchtune_neuron.generation.constraint import Constraint
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.generation.stop_strings import Decode
from torchtune_neuron.modules import TransformerDecoder

Ending = Literal["stop", "stop_string", "length"]  # "stop" means a stop token


class SamplingModel(NamedTuple):
    """A model, with what the sampler needs to know about its device and its tokenizer."""

    model: TransformerDecoder
    backend: Backend
    stop_tokens: frozenset[int]
    usable_tokens: int  # the tokenizer's size, which may be smaller than the model's vocabulary
    decode: Decode
    compiles: bool = True  # compile the decoding step, on the devices that compile by default
    context: int | None = None  # the most tokens in a sequence, if training has extended the model's own limit


class Request(NamedTuple):
    """A prompt to complete. `continues` only saves work: the generated tokens are the same without it.

    The random noise for a token depends only on the seed and on the token's position in the completion, so give each
    turn of a conversation its own seed.
    """

    prompt: Sequence[int]  # the whole prompt, including earlier turns
    limit: int  # the maximum number of new tokens
    seeds: Sequence[int] = (0,)  # one for each completion
    sampling: Sampling = Sampling()
    stop_strings: Sequence[str] = ()  # a completion ends with the token that completes one of these
    keep_cache: bool = False  # keep a finished completion's cache until it is continued or cancelled
    # The request id and member of an earlier completion. This prompt starts with that one's prompt and tokens.
    continues: tuple[int, int] | None = None
    top_tokens: int | None = None  # gives each token `likelihoods`, with this many of the likeliest tokens
    constraints: Sequence[Constraint] = ()  # none, or one for each completion
    images: tuple[PlacedImage, ...] = ()  # all those of the prompt, including earlier turns

    @property
    def prompt_keys(self) -> np.ndarray:
        """What prompts are compared by. Token ids cannot tell two images of one size apart."""
        return keys_of(self.prompt, self.images)


class Likelihoods(NamedTuple):
    """The model's own log-probabilities at one position, before the temperature and any constraint."""

    picked: float
    top: list[tuple[int, float]]  # the likeliest tokens' ids and log-probabilities, best first


class Token(NamedTuple):
    request: int
    member: int  # the index of the completion within its request
    id: int
    log_prob: float
    ending: Ending | None
    likelihoods: Likelihoods | None = None
