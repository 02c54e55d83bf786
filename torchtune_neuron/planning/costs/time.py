"""What a step's work costs in time, counted in FLOPs. Only the order of the choices matters."""

from typing import NamedTuple

from torchtune_neuron.modules import Architecture


class Forward(NamedTuple):
    """The FLOPs of a forward pass."""

    projections: float  # of the mixers
    mlps: float
    head: float
    attention: float  # what the mixers compute outside their projections

    @classmethod
    def of(cls, model: Architecture, slots: float, targets: float, keys: float) -> "Forward":
        """Counts a model's FLOPs. Each of the `slots` meets `keys` keys, or those of its window."""
        projections = mlps = attention = 0.0
        for layer in model.layers:
            rows = min(slots, targets) if model.runs_on_targets_only(layer) else slots
            for path, each in layer.projections(model.hidden_size).items():
                used = layer.experts.top_k if layer.experts and each.experts > 1 else 1
                flops = 2 * rows * used * each.outputs * each.inputs
                if layer.mixer and path.startswith(f"{layer.mixer.name}."):
                    projections += flops
                else:
                    mlps += flops
            if layer.mixer:
                attention += slots * layer.mixer.flops(model.hidden_size, keys)
        return cls(projections, mlps, 2 * targets * model.vocab_size * model.hidden_size, attention)

    def with_backward(self, *, trained: float, reached: float = 1.0) -> float:
        """The FLOPs of both passes, if shares of the weights are `trained`, and of the layers `reached` by backward."""
        layers = self.projections + self.mlps
        return (
            (1 + reached) * layers + 2 * self.head + trained * (layers + self.head) + (1 + 2 * reached) * self.attention
        )

    def recomputed(self, checkpointing: bool | str, *, is_compiled: bool) -> float:
        """The FLOPs that checkpointing adds.

        Autograd stops before an MLP's last product, whose result it does not need. A compiled half runs whole.
        """
        if not checkpointing:
            return 0
        return self.mlps * (1 if is_compiled else 2 / 3) + (checkpointing is True) * (self.projections + self.attention)
