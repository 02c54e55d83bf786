"""An objective is a function of a model and a forest that returns a summed loss. The trainer divides the sum."""

from collections.abc import Callable

from torch import Tensor

from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.modules.target_logits import Sums

# In a dict, "loss" is the sum to minimise. The other sums are divided in the same way, and logged.
Objective = Callable[[TransformerDecoder, Forest], Sums]


def token_loss(model: TransformerDecoder, forest: Forest) -> Tensor:
    """Cross-entropy, summed over the forest's targets."""
    return model(forest, TargetLogits.token_loss)


def named(sums: Sums) -> dict[str, Tensor]:
    return {"loss": sums["loss"], **sums} if isinstance(sums, dict) else {"loss": sums}
