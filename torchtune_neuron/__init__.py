"""Finetune Llama, Mistral, Gemma and Qwen in plain PyTorch, computing no token twice."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.version import __version__

if TYPE_CHECKING:
    from torchtune_neuron.api.finetuning import Result, finetune
    from torchtune_neuron.api.results import evaluate, export
    from torchtune_neuron.api.text_model import TextModel, load
    from torchtune_neuron.engine import Engine

__all__ = [
    "Engine",
    "Result",
    "TextModel",
    "TuneError",
    "UserError",
    "__version__",
    "evaluate",
    "export",
    "finetune",
    "load",
]

# The module of each name that is imported on first use, because importing it imports torch.
_MODULES = {
    "Engine": "engine",
    "Result": "api.finetuning",
    "TextModel": "api.text_model",
    "evaluate": "api.results",
    "export": "api.results",
    "finetune": "api.finetuning",
    "load": "api.text_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
