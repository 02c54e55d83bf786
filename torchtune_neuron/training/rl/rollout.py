"""What was sampled for one prompt: a single completion, or an episode of several turns with tools."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.forest.sample import PlacedImage
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.tokenizers.replies import Reply
from torchtune_neuron.tokenizers.template import Message


@dataclass
class Transcript:
    """Everything that followed an episode's prompt."""

    ids: list[int] = field(default_factory=list)  # the sampled tokens, with the tools' results between the turns
    mask: list[int] = field(default_factory=list)  # 1 for each sampled token
    messages: list[Message] = field(default_factory=list)
    last_reply: Reply = field(default_factory=Reply)
    stop_reason: str = ""
    counts: Counter[str] = field(default_factory=Counter)  # of turns, calls, and each way in which a call can fail
    reward: float | None = None  # from the environment's `get_reward`
    environment_name: str | None = None  # the name of the environment's class


@dataclass
class Rollout:
    row: int
    prompt_ids: np.ndarray
    completion: Completion  # the sampled tokens of all turns, without the tools' results
    text: str
    prompt: Any  # text or messages
    columns: dict[str, Any]
    notes: dict[str, Any] = field(default_factory=dict)  # extra fields for its line in rollouts.jsonl
    transcript: Transcript | None = None  # only with tools or an environment
    images: tuple[PlacedImage, ...] = ()  # those of the prompt

    @property
    def completion_ids(self) -> list[int]:
        """All tokens after the prompt."""
        return self.transcript.ids if self.transcript else self.completion.tokens

    @property
    def completion_mask(self) -> list[int]:
        """1 for each of `completion_ids` that was sampled, and 0 for the others."""
        return self.transcript.mask if self.transcript else [1] * len(self.completion.tokens)

    @property
    def stop_reason(self) -> str:
        return self.transcript.stop_reason if self.transcript else self.completion.ending

    @property
    def messages(self) -> list[Message]:
        """The whole chat, from the prompt on."""
        asked = self.prompt if isinstance(self.prompt, list) else [{"role": "user", "content": self.prompt}]
        first, *later = self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.text}]
        if asked[-1]["role"] == "assistant":  # the model continued this message
            return [*asked[:-1], asked[-1] | first | {"content": asked[-1]["content"] + first["content"]}, *later]
        return [*asked, first, *later]

    def sample(self, weight: float = 1.0, **values: Any) -> Sample:
        """Returns a sample that trains on the sampled tokens. Each of `values` is one number, or one per such token."""
        weights = np.r_[np.zeros(len(self.prompt_ids)), np.where(self.completion_mask, weight, 0)]
        tokens = np.r_[self.prompt_ids, self.completion_ids]
        return Sample([TokenSequence(tokens, weights, values=values, images=self.images)])
