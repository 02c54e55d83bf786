"""Training gives the same losses with the C++ kernels, without a compiler, and with the kernels turned off."""

import pytest

from tests.support.running import column, train
from torchtune_neuron.native import library


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("without", ["no-such-compiler", "false", "switch"])
def test_a_run_has_the_same_losses_without_the_kernels(
    model_of, chats, tmp_path, compiler, monkeypatch, caplog, without, lora
):
    if not library.is_available():
        pytest.skip("needs a C++ compiler, and torch 2.10 or later")
    job, calls, packed = {"model": model_of(), "dataset": chats, "lora": lora, "max_steps": 3}, [], library._packed
    monkeypatch.setattr(library, "_packed", lambda argument: calls.append(1) or packed(argument))
    fused = train(tmp_path / "fused", **job)
    assert calls
    calls.clear()
    monkeypatch.setenv("TORCHTUNE_NEURON_PLAIN_KERNELS", "1") if without == "switch" else compiler(without)
    eager = train(tmp_path / "eager", **job)
    assert not calls
    assert caplog.text.count("need a C++ compiler") == (without != "switch")
    for key in ("loss", "grad_norm"):
        assert column(fused, key) == pytest.approx(column(eager, key), rel=1e-4)
