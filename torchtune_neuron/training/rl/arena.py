"""Sets up a batch's episodes from its prompts, has them played, and asks their environments for rewards."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchtune_neuron.config.method_configs import GRPOSection
from torchtune_neuron.data.encoding.placing import place_images
from torchtune_neuron.data.shapes.prompts import read_prompt
from torchtune_neuron.generation.sampler import Completion, Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tools.threads import Worker
from torchtune_neuron.tools.toolbox import load_toolboxes
from torchtune_neuron.training.rl.environments import EnvironmentPool, require_reset_arguments
from torchtune_neuron.training.rl.episodes import Episode, Formats, Player
from torchtune_neuron.training.rl.prompt import Prompt
from torchtune_neuron.training.rl.result_format import ResultFormat
from torchtune_neuron.training.rl.rollout import Rollout, Transcript
from torchtune_neuron.training.rl.tool_calls import ToolRunner
from torchtune_neuron.training.rl.turn_reader import TurnReader
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed


class Arena:
    """One process's tools and environments."""

    def __init__(
        self, settings: GRPOSection, chat_format: ChatFormat, stop_tokens: Collection[int], max_seq_len: int
    ) -> None:
        """Loads the tools, and checks that the chat template can write their calls and results."""
        assert settings.agent
        self._settings, self._max_seq_len = settings, max_seq_len
        self._format = chat_format.with_defaults(None)  # a stored prompt has its system message already
        self._toolboxes, self._uses_threads = load_toolboxes(settings.agent), settings.tool_timeout is not None
        self._formats = Formats(
            TurnReader(chat_format), ResultFormat(chat_format, stop_tokens), chat_format.tokenizer.decode
        )
        self._runner, self._pool = ToolRunner(settings), EnvironmentPool(self._toolboxes, self._uses_threads)
        self._reset_columns: dict[str, None] = {}
        self._warned_of: set[str] = set()
        self.environments: list[Any] = []  # the instance of each episode that was played last
        for toolbox in self._toolboxes.values():
            if toolbox.schemas:
                self._formats.results.require_tools(self._formats.turns.replies, toolbox.schemas)
            if not (settings.rewards or toolbox.gives_reward):
                raise UserError(
                    f"Nothing scores the episodes of {toolbox.environment_type.__name__}. Give it a method "
                    "get_reward(self), or set grpo.rewards."
                )

    def require_columns(self, prompts: Sequence[Prompt]) -> None:
        """Refuses a `reset` that needs a column which none of these rows has. A row that lacks one passes None."""
        self._reset_columns = {name: None for prompt in prompts for name in prompt.episode.get("row", ())}
        for toolbox in self._toolboxes.values():
            if toolbox.factory:
                require_reset_arguments(toolbox.environment_type, self._reset_columns)

    def play(self, sampler: Sampler, prompts: Sequence[Prompt], sampling: Sampling) -> list[Rollout]:
        """Returns each prompt's group of episodes in turn."""
        self._pool.take_back_all()
        episodes = [episode for place, prompt in enumerate(prompts) for episode in self._group(place, prompt, sampling)]
        Player(sampler, self._runner, self._formats, self._settings).play(episodes)
        scoring = [
            (episode, environment, environment.start_scoring())
            for episode in episodes
            if (environment := episode.environment) and episode.toolbox.gives_reward
        ]
        for episode, environment, task in scoring:
            episode.transcript.reward = environment.reward(task, episode.rollout.row, self._settings.tool_timeout)
            episode.transcript.environment_name = environment.name
        self.environments = [episode.environment.instance for episode in episodes if episode.environment]
        return [episode.rollout for episode in episodes]

    def _group(self, place: int, prompt: Prompt, sampling: Sampling) -> Iterator[Episode]:
        toolbox = self._toolboxes[name := prompt.episode["environment"]]
        by_text: dict[str, tuple[Prompt, str]] = {}
        for seed in prompt.seeds:
            environment, text = self._pool.take(name) if toolbox.factory else None, ""
            if environment:
                row = self._reset_columns | prompt.episode["row"]
                text = environment.reset(row, derive_seed(prompt.seeds[0], "reset"), prompt.row)
            if text not in by_text:
                own = self._after_reset(prompt, text, environment.name) if environment else prompt
                by_text[text] = own, self._formats.decode(own.sequence.inputs.tolist())
            own, context = by_text[text]
            request = own.request(self._settings.max_new_tokens, self._max_seq_len, sampling)._replace(seeds=[seed])
            rollout = replace(own.rollout(Completion(), ""), transcript=(transcript := Transcript()))
            worker = environment.worker if environment else Worker(self._uses_threads)
            variables = prompt.episode["variables"]
            yield Episode(place, rollout, transcript, request, toolbox, variables, environment, worker, context)
        if len(by_text) > 1:
            self._warn_once(
                "different texts",
                f"{toolbox.environment_type.__name__}.reset gave the episodes of one group different texts, so their "
                "rewards compare tasks as well as answers. Draw a task from the row, or with the functions of random, "
                "numpy.random or torch, which are seeded for each group.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            log.warning(message)

    def _after_reset(self, prompt: Prompt, text: str, environment: str) -> Prompt:
        """Returns the prompt with what `reset` returned at the end of its last message."""
        where, kept = f"{environment}.reset on row {prompt.row}", prompt.episode
        *earlier, last = prompt.given
        if not (text or any(message["content"] for message in prompt.given)):
            raise UserError(
                f"{where} returned no text, and the row has no prompt. Return the task from reset, or name the "
                "prompt's column with dataset.columns.prompt=NAME."
            )
        if not text:
            return prompt
        added_text = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
        messages = [*earlier, last | {"content": last["content"] + added_text}]
        chat = kept["system"] + (read_prompt(messages) if prompt.sequence.images else messages)
        tools = self._toolboxes[kept["environment"]].schemas
        rendered = self._format.render(chat, tools, prompt=True, variables=kept["variables"])
        ids = self._format.tokenizer.encode(rendered)
        if (added := len(ids) - len(prompt.sequence.inputs)) > self._settings.max_reset_tokens:
            self._warn_once(
                "long text",
                f"{where} returned {added:,} tokens, so the run may need more memory than it planned. Raise "
                f"grpo.max_reset_tokens from {self._settings.max_reset_tokens}.",
            )
        if len(ids) >= self._max_seq_len:
            raise UserError(
                f"After {where} the prompt has {len(ids):,} tokens, which leaves no room within "
                f"max_seq_len={self._max_seq_len}. Return less text, or raise max_seq_len."
            )
        images = place_images(ids, [each.image for each in prompt.sequence.images], self._format)
        sequence = replace(prompt.sequence, tokens=np.r_[ids, 0], weights=np.r_[np.zeros(len(ids)), 1], images=images)
        return prompt._replace(sequence=sequence, given=messages)
