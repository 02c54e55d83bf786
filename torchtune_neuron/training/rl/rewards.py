"""Finds the rewards that `grpo.rewards` names, and calls them as TRL does."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchtune_neuron.config.named_code import described, find_code, is_given
from torchtune_neuron.data.shapes.image_loader import ImageLoader
from torchtune_neuron.data.shapes.prompts import read_prompt
from torchtune_neuron.generation.answering import Prompt
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.reward_scores import encode_scored, reward_scores
from torchtune_neuron.tools.threads import call
from torchtune_neuron.training.rl import built_in_rewards
from torchtune_neuron.utils.errors import UserError, suggest

BUILT_IN = ("exact_match", "last_number", "valid_json")
_FORMS = "A reward can also be FILE.py:FUNCTION, MODULE:FUNCTION, regex:PATTERN or model:FOLDER."


@dataclass(frozen=True)
class Reward:
    name: str  # as written in the config
    function: Callable[..., Any]

    @classmethod
    def find(cls, name: str, device: str, dtype: str) -> "Reward":
        kind, _, rest = name.partition(":")
        if name in BUILT_IN:
            return cls(name, getattr(built_in_rewards, name))
        if not rest:
            raise UserError(f"grpo.rewards: there is no reward '{name}'. {suggest(name, BUILT_IN)} {_FORMS}")
        if kind not in ("model", "regex") or is_given(name, "grpo.rewards"):
            return cls(name, find_code(name, "grpo.rewards"))
        if kind == "model":
            return cls(name, _reward_model(rest, device, dtype))
        try:
            return cls(name, built_in_rewards.regex(rest))
        except re.error as error:
            raise UserError(f"grpo.rewards: cannot use '{name}': {error}") from None

    @property
    def judges_answers(self) -> bool:
        """Whether the function takes parsed `Reply` objects. Other rewards get completions in TRL's format."""
        return any(self.function is getattr(built_in_rewards, name) for name in BUILT_IN)

    @property
    def short_name(self) -> str:
        return (
            self.name.partition(":")[0]
            if self.name.startswith(("model:", "regex:"))
            else re.split("[:.]", self.name)[-1]
        )

    def require_arguments(self, available: Sequence[str]) -> None:
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.default is parameter.empty and name not in available:
                raise UserError(
                    f"The reward {self.name} needs '{name}', but no row has that column. {suggest(name, available)}"
                )

    def __call__(self, lists: dict[str, list[Any]], others: dict[str, Any], rows: list[str]) -> list[float]:
        """Returns each completion's reward, with NaN in place of None. `rows` names each completion's dataset row."""
        try:
            values = self._call(lists | others)
        except Exception as error:
            raise UserError(
                f"The reward {self.name} failed on {self._culprit(lists, others, rows)}: {described(error)}"
            ) from None
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            given = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:60]
            raise UserError(
                f"The reward {self.name} returned {given} for the {len(rows)} completions of {_listed(rows)}. "
                "It must return a list with a number or None for each completion."
            )
        for value, row in zip(values, rows, strict=True):
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise UserError(
                    f"The reward {self.name} returned {value!r:.60} for a completion of {row}. "
                    "It must return a finite number, or None to leave a completion out."
                )
        return [math.nan if value is None else float(value) for value in values]

    def _call(self, arguments: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return call(partial(self.function, **arguments))

    def _culprit(self, lists: dict[str, list[Any]], others: dict[str, Any], rows: list[str]) -> str:
        """Returns the first row whose completions make the function fail on their own."""
        for row in dict.fromkeys(rows):
            places = [place for place, name in enumerate(rows) if name == row]
            try:
                self._call({name: [values[place] for place in places] for name, values in lists.items()} | others)
            except Exception:
                return row
        return _listed(rows)


def _reward_model(name: str, device: str, dtype: str) -> Callable[..., list[float]]:
    loaded = SavedModel(name).load(device, dtype, scores=True, images=True)

    def encode(prompt: Any, completion: Any, loader: ImageLoader) -> Prompt:
        if isinstance(prompt, str):
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        elif any(isinstance(message["content"], list) for message in prompt):  # only one with images has parts
            if loaded.model.vision is None:
                raise UserError(f"A prompt has an image, which the reward model cannot see. {loaded.image_refusal}")
            prompt = read_prompt(prompt, loader=loader)
        return encode_scored(loaded, loaded.chat_format, prompt + completion)

    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        loader, chats = ImageLoader(), zip(prompts, completions, strict=True)
        return reward_scores(loaded, [encode(prompt, completion, loader) for prompt, completion in chats])

    return score


def _listed(rows: list[str]) -> str:
    distinct = list(dict.fromkeys(rows))
    return ", ".join(distinct if len(distinct) <= 4 else [*distinct[:4], "..."])
