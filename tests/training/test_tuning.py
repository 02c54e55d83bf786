"""Frozen weights, groups, Muon and schedules, against plain torch and transformers."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import pytest
import torch
import transformers

from tests.support.running import DISTRIBUTED, assert_same_run, tensors, their_model, train
from tests.support.sequences import gradients, prepared, summed_loss
from torchtune_neuron import UserError
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.config.schema import ScheduleSection
from torchtune_neuron.job.job import prepare
from torchtune_neuron.optim.lr_schedule import lr_factor

FREEZE = ["*embed_tokens*", "model.layers.0.*", "*.k_proj.weight"]
GROUPS = [{"match": "*up_proj*", "lr_scale": 0.25}, {"match": ["*norm*", "*.mlp.*"], "weight_decay": 0}]
RATES = {"lr": 0.01, "weight_decay": 0.5}


def assert_equals_torch(folder, settings, optimizers_of, tolerance=2e-4):
    train(folder, DISTRIBUTED, **settings, lr_scheduler="constant", clip_grad_norm=None, max_steps=3)
    job, theirs = prepared(**settings, max_steps=3), their_model(settings["model"])
    optimizers = optimizers_of(dict(theirs.named_parameters()))
    for batch in job.batches:
        loss = summed_loss(lambda ids: theirs(ids).logits, job.data.train.samples(batch.samples))
        gradients(theirs, loss / job.data.train.trained[batch.samples].sum())
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(tensors(folder / "final"), theirs.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("kind", [{}, {"_component_": "torch.optim.AdamW"}], ids=["ours", "torch's"])
def test_freeze_and_groups_equal_torchs_parameter_groups(model_of, chats, tmp_path, kind, fuse):
    def optimizers_of(parameters):
        groups = [
            {"params": [each], "lr": 0.01 * (0.25 if "up_proj" in name else 1)}
            | {"weight_decay": 0 if ("norm" in name or ".mlp." in name) and "up_proj" not in name else 0.5}
            for name, each in parameters.items()
            if not any(fnmatchcase(name, pattern) for pattern in FREEZE)
        ]
        return [torch.optim.AdamW(groups, eps=1e-4)]

    settings = {"model": model_of("llama_biased"), "dataset": chats, "freeze": FREEZE, "parallel.fuse": fuse}
    assert_equals_torch(
        tmp_path, settings | {"optimizer": kind | RATES | {"eps": 1e-4, "groups": GROUPS}}, optimizers_of
    )


@pytest.mark.parametrize(
    ("kind", "adjust"), [({"name": "muon"}, "match_rms_adamw"), ({"_component_": "torch.optim.Muon"}, None)], ids=str
)
def test_muon_equals_torchs_beside_adamw(model_of, chats, tmp_path, kind, adjust):
    """Both orthogonalise in bf16, where a gradient's last digit can change the result."""

    def optimizers_of(parameters):
        matrices = [each for name, each in parameters.items() if name.endswith("_proj.weight")]
        others = [each for name, each in parameters.items() if not name.endswith("_proj.weight")]
        return [torch.optim.Muon(matrices, **RATES, adjust_lr_fn=adjust), torch.optim.AdamW(others, **RATES)]

    settings = {"model": model_of(), "dataset": chats, "optimizer": kind | RATES, "parallel.fuse": True}
    assert_equals_torch(tmp_path, settings, optimizers_of, 1.5e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.name": "muon", "dtype": "bf16", "freeze": FREEZE},
        {"lora": True, "freeze": "*lora_A*", "optimizer.groups": [{"match": "*.1.*lora_B*", "lr_scale": 4}]},
    ],
    ids=["muon", "lora"],
)
def test_freeze_groups_and_muon_resume_exactly(model_of, chats, tmp_path, settings, caplog):
    job = {"model": model_of(), "dataset": chats, "save_every_n_steps": 2} | settings
    train(tmp_path / "whole", **job)
    train(tmp_path / "resumed", **job, resume_from_checkpoint=tmp_path / "whole/step_2")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 0)
    assert "will not repeat" not in caplog.text
    early, late = (tensors(tmp_path / f"whole/step_{step}") for step in (2, 4))
    patterns = FREEZE if "dtype" in settings else ["*lora_A*"]
    for name in (name for name in late if "norm" not in name):
        assert early[name].equal(late[name]) == any(fnmatchcase(name, pattern) for pattern in patterns), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": ["layers.0.*"]}, r"'layers.0.\*' matches no parameter.*such as model.layers.0"),
        ({"freeze": ["lm_head*"]}, "head is tied"),
        ({"freeze": ["*"]}, "no parameter to train"),
        ({"freeze": "*mlp*", "optimizer.groups": [{"match": "*up_proj*"}]}, "matches no trained parameter"),
        ({"optimizer": {"_component_": "torch.optim.SGD", "groups": [{"mach": "*"}]}}, "Did you mean 'match'"),
    ],
    ids=str,
)
def test_a_pattern_that_selects_nothing_is_refused(model_of, chats, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(model=model_of("llama3"), dataset=chats, **settings)


def test_a_recipe_that_declares_its_own_freeze_key_keeps_it(model_of, chats):
    @dataclass(kw_only=True)
    class Earlier(Config):
        freeze: int = 0

    job = prepare(load_config(Earlier, None, [f"model={model_of()}", f"dataset={chats}", "freeze=2"])).job
    assert (job.config.freeze, job.selection.freeze) == (2, ())


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 6, "min_lr_ratio": 0.1, "decay_type": "linear"}),
    ],
)
def test_a_minimum_lr_and_wsd_equal_transformers_after_warmup(name, theirs, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    expected = transformers.get_scheduler(theirs, optimizer, 4, 30, options).lr_lambdas[0]
    section = ScheduleSection(name=name, warmup_steps=4, min_lr_ratio=0.1)
    assert [lr_factor(section, step, 30) for step in range(5, 31)] == pytest.approx([*map(expected, range(4, 30))])
