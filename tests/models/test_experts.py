"""The balance loss, the experts' load, and PEFT's adapters for experts."""

import peft
import pytest
import torch

from tests.support.peft_checks import IDS
from tests.support.running import assert_same_run, column, tensors, their_model, train
from tests.support.sequences import prepared, summed_loss
from torchtune_neuron import UserError
from torchtune_neuron.generation.loading import SavedModel

SGD = {"_component_": "torch.optim.SGD", "lr": 1.0}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe"])
def test_the_balance_loss_and_the_load_are_those_of_each_sequence_alone(model_of, chats, tmp_path, family):
    settings = {"model": model_of(family), "dataset": chats, "max_steps": 1, "optimizer": SGD, "clip_grad_norm": None}
    settings |= {"router_loss_weight": 0.5, "lr_scheduler": "constant", "lr_scheduler.warmup_steps": 0}
    (line,) = train(tmp_path / "tree", **settings)
    job, theirs = prepared(**settings), their_model(model_of(family))
    indices = job.batches.batch(1).samples
    samples, balance, load, slots = job.data.train.samples(indices), 0, 0, 0
    for inputs in (sequence.inputs for sample in samples for sequence in sample.sequences):
        output = theirs(torch.tensor(inputs).long()[None], output_router_logits=True)
        balance, slots = balance + output.aux_loss * len(inputs), slots + len(inputs)
        load += torch.stack([each.topk(2).indices.flatten().bincount(minlength=5) for each in output.router_logits])
    loss = summed_loss(lambda ids: theirs(ids).logits, samples) / job.data.train.trained[indices].sum()
    (loss := loss + 0.5 * balance / slots).backward()
    torch.optim.SGD(theirs.parameters(), 1.0).step()
    assert (line["loss"], line["router_loss"]) == pytest.approx((loss.item(), balance.item() / slots), rel=1e-5)
    assert line["expert_load_max"] == pytest.approx((load.amax(1) / load.float().mean(1)).mean().item())
    assert line["experts_idle"] == pytest.approx((load == 0).float().mean().item())
    trained = their_model(tmp_path / "tree/final").state_dict()
    torch.testing.assert_close(trained, theirs.state_dict(), atol=2e-5, rtol=1e-4)
    for name, layout in {
        "rows": {"packing": "none"},
        "cut": {"tokens_per_pass": 1, "activation_checkpointing": True},
    }.items():
        assert column(train(tmp_path / name, **settings, **layout), "expert_load_max") == [line["expert_load_max"]]
        assert_same_run(tmp_path / name, tmp_path / "tree")


def peft_adapter(base, folder, parameters):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["v_proj"], target_parameters=parameters, init_lora_weights=False)
    adapted = peft.get_peft_model(their_model(base), config)
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("order", [1, -1])
def test_pefts_adapter_for_experts_is_read_and_trained_on(model_of, chats, tmp_path, family, order):
    adapted = peft_adapter(model_of(family), tmp_path / "peft", ["experts.gate_up_proj", "experts.down_proj"][::order])
    ours = SavedModel(str(tmp_path / "peft")).load("cpu", "fp32").model
    torch.testing.assert_close(ours(IDS), adapted(IDS).logits, atol=3e-5, rtol=1e-4)
    settings = {"lora.init_from": tmp_path / "peft", "optimizer.lr": 0.0, "max_steps": 1}
    train(tmp_path / "run", model=model_of(family), dataset=chats, **settings)
    torch.testing.assert_close(tensors(tmp_path / "run/adapter"), tensors(tmp_path / "peft"), rtol=0, atol=0)


@pytest.mark.parametrize("parameter", ["experts.gate_up_proj", "experts.down_proj"])
def test_an_adapter_for_one_of_the_experts_matrices_is_refused(model_of, tmp_path, parameter):
    """PEFT gives the tensors the same names for either matrix, so the two cases cannot be told apart."""
    peft_adapter(model_of("gpt_oss"), tmp_path, [parameter])
    with pytest.raises(UserError, match="experts in part"):
        SavedModel(str(tmp_path)).load("cpu", "fp32")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"router_loss_weight": 0.1}, "has none"),
        ("mixtral", {"optimizer.name": "muon"}, "Muon would"),
        ("mixtral", {"lora.targets": ["gate_proj"]}, "matches no layer"),
    ],
)
def test_settings_that_do_not_suit_the_models_experts_are_refused(model_of, chats, tmp_path, family, settings, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, model=model_of(family), dataset=chats, **settings)
