"""A dataset's prompt, with what sampling and scoring need to know about its row."""

from typing import Any, NamedTuple

from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.forest import TokenSequence
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.training.rl.rollout import Rollout


class Prompt(NamedTuple):
    row: int
    sequence: TokenSequence
    seeds: list[int]  # one for each member of its group
    given: Any  # text or messages
    columns: dict[str, Any]
    episode: dict[str, Any]  # what `EpisodeEncoder` kept; empty without tools and environments

    @classmethod
    def of(cls, dataset: Dataset, index: int, seeds: list[int]) -> "Prompt":
        extra, (sequence,) = dataset.extra(index), dataset[index].sequences
        return cls(
            int(dataset.rows[index]), sequence, seeds, extra["prompt"], extra["columns"], extra.get("episode", {})
        )

    def request(self, max_new_tokens: int, max_seq_len: int, sampling: Sampling) -> Request:
        ids, images = self.sequence.inputs, self.sequence.images
        return Request(ids.tolist(), min(max_new_tokens, max_seq_len - len(ids)), self.seeds, sampling, images=images)

    def rollout(self, completion: Completion, text: str) -> Rollout:
        ids, images = self.sequence.inputs, self.sequence.images
        return Rollout(self.row, ids, completion, text, self.given, self.columns, images=images)
