"""An objective is a function of a model and a forest that returns a summed loss. The trainer divides the sum."""

from collections.abc import Callable

from torch import Tensor

from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.modules.target_logits import Sums
from torchtune_neuron.utils.errors import UserError

# In a dict, "loss" is the sum to minimise. The other sums are divided in the same way, and logged.
Objective = Callable[[TransformerDecoder, Forest], Sums]


def token_loss(model: TransformerDecoder, forest: Forest) -> Tensor:
    """Cross-entropy, summed over the forest's targets."""
    return model(forest, TargetLogits.token_loss)


def named(sums: Sums) -> dict[str, Tensor]:
    """Returns what an objective returned as a dict, with "loss" first. Refuses anything but scalar tensors."""
    sums = sums if isinstance(sums, dict) else {"loss": sums}
    if "loss" not in sums:
        raise UserError(f"The objective returned the keys {list(sums)}. Add 'loss', the sum to minimise.")
    for name, value in sums.items():
        if not isinstance(value, Tensor) or value.ndim:
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise UserError(f"The objective's '{name}' must be a scalar tensor, summed over the forest, not {found}.")
    return {"loss": sums["loss"], **sums}
