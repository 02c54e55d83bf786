"""The interface of an output head, which follows the final norm. `models/heads.py` lists the kinds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self


@dataclass(frozen=True)
class Head(ABC):
    """A kind of output head: its outputs, and how transformers and PEFT store a model that has it."""

    name: ClassVar[str]  # the value of `Method.head` that selects it
    description: ClassVar[str]  # how messages refer to a model with this head, such as "a reward model"
    writes_text: ClassVar[bool]  # whether its outputs are the next token's logits
    peft_task: ClassVar[str]  # `task_type` in adapter_config.json
    pipeline_tag: ClassVar[str]  # in the model card
    # The checkpoint name of the linear layer that replaces `lm_head`, if there is one. LoRA trains and saves this layer
    # in full.
    layer: ClassVar[str | None] = None

    @abstractmethod
    def outputs(self, vocab_size: int) -> int:
        """Returns the number of outputs for each token."""

    @abstractmethod
    def config_keys(self, model_type: str) -> dict[str, Any]:
        """Returns the keys to set in an exported config.json.

        Raises a UserError if transformers could not load the result.
        """

    @classmethod
    @abstractmethod
    def of_config(cls, config: dict[str, Any]) -> Self | None:
        """Returns the head that a config.json describes, or None if it describes another kind."""

    @classmethod
    def of_adapter(cls, config: dict[str, Any]) -> Self | None:
        """Returns the head that an adapter_config.json describes, or None if it describes another kind."""
        head = cls()
        # PEFT lists both of its usual names for a classifier's layer, whichever one the model has.
        saved = set(config.get("modules_to_save") or ())
        if head.layer:
            saved -= {"classifier", "score"} - {head.layer}
        is_ours = config.get("task_type") == head.peft_task and saved == set(head.peft_keys.get("modules_to_save", ()))
        return head if is_ours else None

    @property
    def peft_keys(self) -> dict[str, Any]:
        """The keys to set in an exported adapter_config.json."""
        if self.layer is None:
            return {"task_type": self.peft_task}
        return {"task_type": self.peft_task, "modules_to_save": [self.layer]}

    @property
    def stored_names(self) -> tuple[str, ...]:
        """The names of the tensors that replace `lm_head`. An adapter stores them under PEFT's prefix."""
        return (f"{self.layer}.weight",) if self.layer else ()


class TokenHead(Head):
    """A language model's head: `lm_head`, or the embedding if the two are tied."""

    name = "tokens"
    description = "a language model"
    writes_text = True
    peft_task = "CAUSAL_LM"
    pipeline_tag = "text-generation"

    def outputs(self, vocab_size: int) -> int:
        return vocab_size

    def config_keys(self, model_type: str) -> dict[str, Any]:
        return {}

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> None:
        """Returns None: this head is the default, so no key of a config.json selects it."""
        return None
