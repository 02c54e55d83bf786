"""FlexAttention's kernels: their numbers, and whether each card's shared memory holds them."""

import pytest
import torch

from tests.support import card
from tests.support.card import CARDS, attention
from tests.support.ready import ready_architectures
from torchtune_neuron.modules.attention.tiles import kernel_options

long = pytest.mark.long
pretended = pytest.mark.skipif(not card.is_possible(), reason=card.NEEDS)
HEADS = sorted({each.head_dim for model in ready_architectures().values() for each in model.attentions})
PLAIN, WINDOW_AND_CAP = (None, None), (100, 2.0)
IN_CI = ("t4", "h100")  # plain cores, and Hopper's buffers; test_cuda_counts.py fits an L4's tiles
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.mark.skipif(not (torch.cuda.is_available() or card.is_possible()), reason=card.NEEDS)
@pytest.mark.parametrize(
    "cases",
    [
        [(32, torch.float32, *WINDOW_AND_CAP)],
        pytest.param([(64, dtype, *each) for dtype in TOLERANCES for each in (PLAIN, WINDOW_AND_CAP)], marks=long),
        pytest.param([(size, torch.bfloat16, *PLAIN) for size in (80, 256, 512)], marks=long),
    ],
    ids=["fp32", "each dtype", "other heads"],
)
def test_outputs_and_gradients_equal_the_dense_masks_in_fp64(cases):
    for case, errors in zip(cases, card.on_gpu("h100", attention.errors, *cases), strict=True):
        assert max(errors) < TOLERANCES[case[1]], case


def assert_fit(name, cases):
    sizes = card.with_shapes(name, attention.shared_memory, *cases)
    print(name, cases, sizes)
    assert len(sizes) == 2 * len(cases)  # forward and backward
    assert 0 < min(sizes) <= max(sizes) <= CARDS[name].shared_memory


def usual_dtype(name):
    return torch.float16 if name == "t4" else torch.bfloat16


@pretended
@pytest.mark.parametrize("name", [pytest.param(name, marks=[long] * (name not in IN_CI)) for name in CARDS])
def test_the_kernels_of_every_ready_config_fit(name):
    assert {256, 512} <= set(HEADS)
    # No tile of 512 fits a T4, so there such a model takes a dense mask.
    assert_fit(name, [(size, usual_dtype(name), *WINDOW_AND_CAP) for size in HEADS if (name, size) != ("t4", 512)])


@long
@pretended
@pytest.mark.parametrize("name", CARDS)
def test_plain_kernels_heads_of_512_and_fp32_fit(name):
    capability = float("{}.{}".format(*CARDS[name].capability))
    asked = [(size, usual_dtype(name), *PLAIN) for size in HEADS] + [(512, usual_dtype(name), *WINDOW_AND_CAP)]
    asked += [(size, torch.float32, *WINDOW_AND_CAP) for size in (128, 256)]
    # What no tile fits goes to a dense mask.
    cases = [case for case in asked if kernel_options(capability, case[0], case[1].itemsize)]
    assert cases == asked or name == "t4"
    assert_fit(name, cases)
