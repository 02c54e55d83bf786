"""What a model outputs after its last norm. `models/heads.py` lists the kinds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self


@dataclass(frozen=True)
class Head(ABC):
    """A kind of head: its outputs, and how transformers and PEFT store a model that has it."""

    name: ClassVar[str]  # by which a training method asks for it
    description: ClassVar[str]  # of a model with this head, for messages: "a reward model"
    writes_text: ClassVar[bool]  # its outputs are the next token's logits
    peft_task: ClassVar[str]  # `task_type` in adapter_config.json
    pipeline_tag: ClassVar[str]  # in the model card
    # The stored name of the linear layer that replaces `lm_head`, if there is one. LoRA trains and stores it whole.
    layer: ClassVar[str | None] = None

    @abstractmethod
    def outputs(self, vocab_size: int) -> int:
        """How many numbers it gives for a token."""

    @abstractmethod
    def config_keys(self, model_type: str) -> dict[str, Any]:
        """The keys to set in an exported config.json. Raises a UserError if transformers could not load the result."""

    @classmethod
    @abstractmethod
    def of_config(cls, config: dict[str, Any]) -> Self | None:
        """The head that a config.json describes, or None if it is of another kind."""

    @classmethod
    def of_adapter(cls, config: dict[str, Any]) -> Self | None:
        """The head that an adapter_config.json describes, or None if it is of another kind."""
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
        """The tensors that it has in place of `lm_head`. An adapter holds them under PEFT's prefix."""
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
        """Every family reads its config.json as a language model, so no key has to say so."""
        return None
