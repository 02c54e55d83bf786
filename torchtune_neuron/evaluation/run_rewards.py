"""Decides what judges the responses: the rewards and tools that the user names, or else those of a GRPO run."""

import json
import shlex
from typing import Any

from torchtune_neuron.config.loading import python_values
from torchtune_neuron.config.method_configs import GRPOSection
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.training.rl.own_code import CODE_KEYS, own_code
from torchtune_neuron.utils.console import log

SAMPLING_KEYS = ("group_size", "temperature", "top_k", "top_p")
_LIMITS = ("max_new_tokens", "max_turns", "tool_timeout", "max_result_characters", "max_reset_tokens")


def grpo_section(models: dict[str, SavedModel], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the `grpo` keys with which all models are judged: those given, and the rest from the GRPO runs.

    Without `given`, the result is empty unless the runs have the same rewards and tools, and these are safe to run.
    """
    wanted = {*CODE_KEYS, *_LIMITS, *(SAMPLING_KEYS if given.keys() & SAMPLING_KEYS else ())}
    wanted = (wanted if "rewards" in given else wanted | {"reward_weights"}) - given.keys()
    runs = {name: _keys_of(name, model, wanted) for name, model in models.items() if model.run.get("grpo")}
    sections = [section for section in runs.values() if section is not None]
    if not sections or len(sections) < len(runs):
        return given
    judges = [[section.get(key) for key in (*CODE_KEYS, "reward_weights")] for section in sections]
    if any(judge != judges[0] for judge in judges):
        log.warning(
            "The GRPO runs have different rewards or tools, so none of those is used. Name one set for all with "
            "--reward and the grpo keys, or score each run alone."
        )
        return given
    return dict(python_values(sections[0])) | given


def _keys_of(name: str, model: SavedModel, wanted: set[str]) -> dict[str, Any] | None:
    """Returns the wanted keys that a run changed from their defaults, or None if they name code of unknown origin."""
    if not isinstance(stored := model.run["grpo"], dict):
        return None
    section = {key: value for key, value in stored.items() if key in wanted and value != getattr(GRPOSection, key, [])}
    code = {key: own_code(model.files.folder.parent, key, section[key]) for key in CODE_KEYS if key in section}
    if all(code.values()):
        return section | code
    log.warning(
        f"The rewards and tools of {name} are not run: this user did not train it on this machine, or the code has "
        f"changed or moved since. If you trust that code, add: {_flags(section)}"
    )
    return None


def _flags(section: dict[str, Any]) -> str:
    keys = [f"grpo.{key}={json.dumps(section[key])}" for key in ("reward_weights", *CODE_KEYS[1:]) if key in section]
    rewards = ["--reward", *map(str, as_list(section["rewards"]))] if "rewards" in section else []
    return shlex.join([*keys, *rewards])
