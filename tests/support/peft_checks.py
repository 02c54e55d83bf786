"""Loads our adapters in PEFT."""

import json
import warnings

import peft
import pytest
import torch

from tests.support.running import their_model
from tests.support.sequences import prepared, summed_loss
from torchtune_neuron.generation.loading import SavedModel

IDS = torch.randint(320, (2, 33), generator=torch.Generator().manual_seed(0))


def with_adapter(base, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # PEFT only warns about missing keys
        return peft.PeftModel.from_pretrained(base, folder, **options)


def assert_all_agree(base, run, settings):
    """Compares PEFT with the adapter, transformers with the merged model, and the model that was trained."""
    unadapted = base(IDS).logits
    adapted = with_adapter(base, run / "adapter")
    logits = adapted(IDS).logits
    assert (logits - unadapted).abs().max() > 0.05
    torch.testing.assert_close(their_model(run / "final")(IDS).logits, logits, atol=3e-5, rtol=1e-4)
    torch.testing.assert_close(
        SavedModel(str(run / "adapter")).load("cpu", "fp32").model(IDS), logits, atol=3e-5, rtol=1e-4
    )
    held_out = prepared(**settings).data.validation
    loss = (
        summed_loss(lambda ids: adapted(ids).logits, [held_out[i] for i in range(len(held_out))])
        / held_out.trained.sum()
    )
    live = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    assert live == pytest.approx(loss.item(), rel=1e-5)
