"""The experts' projection on an NVIDIA GPU, where it never makes the host wait."""

from torchtune_neuron.modules.experts.stacked import StackedLinear


class TritonStackedLinear(StackedLinear):
    """Runs our Triton kernels, for the weight and for its adapters, wherever torch would loop over the experts."""

    is_tuned = True
