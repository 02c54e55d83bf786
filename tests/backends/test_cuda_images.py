"""Training on images by the CUDA path: on a real GPU if there is one, and otherwise on a simulated one."""

import pytest
import torch

from tests.support import simulated_gpu
from tests.support.image_runs import write_image_rows
from tests.support.running import DISTRIBUTED, assert_same_run, column, train
from tests.support.simulated_gpu import attention, on_gpu
from tests.support.vision_models import write_vision_model

long = pytest.mark.long
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS
)
WIDE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}


@long
def test_flex_attention_lets_an_image_see_ahead_in_forward_and_backward():
    (errors,) = on_gpu("l4", attention.errors, (32, torch.float32, 100, None, True))
    assert max(errors) < 1e-4


@long
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {}),
        ("idefics3", {"vision.train_tower": True, "activation_checkpointing": True}),
        ("qwen3_5", {"compile": False, "lora": True}),
        ("idefics3", {"compile": False, "parallel.cpu_offload": True}),
        ("idefics3", {"compile": False, "parallel.cpu_offload": True, "vision.train_tower": True}),
        ("idefics3", {"compile": False, "dtype": "bf16", "lora.quantize_base": True}),
    ],
    ids=str,
)
def test_a_run_equals_the_cpus(tmp_path, family, settings):
    model = write_vision_model(tmp_path / "model", family, **({} if family == "qwen3_5" else {"text": WIDE}))
    job = {"recipe": DISTRIBUTED, "model": model, "dataset": write_image_rows(tmp_path / "rows"), "shuffle": False}
    job |= {"max_steps": 3, "global_batch_size": 4} | settings
    expected = train(tmp_path / "cpu", **job | {"compile": False, "parallel.cpu_offload": False})
    found = on_gpu("l4", train, tmp_path / "cuda", **job, device="cuda")
    if "dtype" in settings:
        assert column(found) == pytest.approx(column(expected), rel=0.01)
    else:
        assert_same_run(tmp_path / "cuda", tmp_path / "cpu", 2e-3)
