"""`state.json`: everything in a checkpoint other than tensors."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin

from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, STATE_FILE
from torchtune_neuron.config.schema import Config, as_list
from torchtune_neuron.config.typed import field_types, options, structure
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json, require_format, write_json

STATE_FORMAT = 1
_REQUIRED = ("step", "settings", "total_steps")
_REUSED_SETTINGS = ("model_revision", "chat_template_date", "dtype", "global_batch_size", "global_batch_tokens", "seed")


@dataclass
class TrainerState:
    step: int = 0
    run_id: str = ""  # random, and kept across resumes
    settings: dict[str, Any] = field(default_factory=dict)  # the resolved config
    data: str = ""  # a fingerprint of the tokens
    inputs: dict[str, str] = field(default_factory=dict)  # digests of the data's sources and of the models
    total_steps: int = 0
    optimizer: str | None = None  # the optimizer's name, if its state was saved
    optimizer_starts_after: int = 0  # the step of the model-only checkpoint that the run resumed from
    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    owes_validation: bool = False
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    stream: dict[str, Any] | None = None  # the position in a streamed dataset
    is_finished: bool = False  # training has ended, and this checkpoint was saved for the export

    def write(self, checkpoint: Path) -> None:
        write_json(
            checkpoint / RESUME_FOLDER / STATE_FILE, {"format_version": STATE_FORMAT, **dataclasses.asdict(self)}
        )

    @classmethod
    def read(cls, checkpoint: Path) -> "TrainerState":
        file = checkpoint / RESUME_FOLDER / STATE_FILE
        if not file.is_file():
            raise UserError(
                f"{checkpoint} is not a checkpoint: it has no {RESUME_FOLDER}/{STATE_FILE}. Name a step_N folder, "
                "or start a new run from its weights with model=."
            )
        state = read_json(file)
        require_format(state, STATE_FORMAT, checkpoint)
        if name := _faulty_field(state):
            raise UserError(f"{file} has no valid '{name}'.")
        return cls(**{item.name: state[item.name] for item in dataclasses.fields(cls) if item.name in state})


def are_settings(values: dict[str, Any]) -> bool:
    """Returns whether `values` are a run's resolved settings, checking only the keys that resuming reads."""
    sections = [*as_list(values.get("dataset")), values.get("optimizer")]
    if not values.get("model") or len(sections) < 2 or not all(isinstance(section, dict) for section in sections):
        return False
    try:
        for key in values.keys() & set(_REUSED_SETTINGS):
            structure(values[key], field_types(Config)[key], key)
    except UserError:
        return False
    return True


def _faulty_field(state: dict[str, Any]) -> str | None:
    for name, expected in field_types(TrainerState).items():
        if not (_is_a(state[name], expected) if name in state else name not in _REQUIRED):
            return name
    if not are_settings(state["settings"]):
        return "settings"
    kinds = {"streams": list, "samples": int, "laps": int}
    if (stream := state.get("stream")) and not all(_is_a(stream.get(name), kind) for name, kind in kinds.items()):
        return "stream"
    return None


def _is_a(value: Any, expected: Any) -> bool:
    kinds = {get_origin(option) or option for option in options(expected)}
    if type(value) is int:
        return float in kinds or (int in kinds and value >= 0)
    return type(value) in kinds
