"""The CPU's shortcut through a block in a decoding step gives what the block's modules give."""

from unittest import mock

import pytest
import torch

from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.modules.block import Block
from torchtune_neuron.modules.lora import LoRASpec, apply_lora
from torchtune_neuron.modules.tuned.native_block import NativeBlock
from torchtune_neuron.native import library


@pytest.mark.parametrize(
    ("family", "dtype", "targets"),
    [("qwen2", "fp32", ()), ("qwen3", "bf16", ()), ("granite", "fp32", ("v_proj", "o_proj"))],
    ids=str,
)
def test_a_step_equals_the_plain_blocks(model_of, family, dtype, targets):
    if not library.is_available():
        pytest.skip("needs a C++ compiler, and torch 2.10 or later")
    loaded = SavedModel(str(model_of(family))).load("cpu", dtype)
    if targets:
        apply_lora(loaded.model, LoRASpec(rank=2, alpha=4, targets=targets))
        torch.manual_seed(0)
        for name, module in loaded.model.named_modules():
            if name.endswith(".adapters"):
                for parameter in module.to_empty(device="cpu").parameters():
                    parameter.data.normal_(std=0.2)
    model = SamplingModel(loaded.model, loaded.backend, frozenset(), 331, str)
    requests = [Request([5, 6, 7], 5), Request([5, 9], 3)]  # the last steps have one row
    with mock.patch.object(NativeBlock, "_step", autospec=True, side_effect=NativeBlock._step) as step:
        found = Sampler(model, 1 << 30).complete(requests)
    assert step.call_count == 4 * len(loaded.model.layers)
    with mock.patch.object(NativeBlock, "forward", Block.forward):
        assert found == Sampler(model, 1 << 30).complete(requests)
