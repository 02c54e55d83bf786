"""What is exported or loaded in 16 bits keeps the update, which rounding to the nearest value would undo."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.running import column, tensors, their_model, train, train_on_ranks
from tests.support.updates import nearest, share_kept
from torchtune_neuron import Engine
from torchtune_neuron.checkpoint.hf_checkpointer import FullModelHFCheckpointer
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.generation.loading import SavedModel

# A small update moves few weights, so it takes many to measure it.
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
DEFAULT_RATE = {"optimizer.lr": ..., "optimizer.eps": ..., "lr_scheduler": "constant", "lr_scheduler.warmup_steps": 0}
REWARD = "def even(completion_ids, **others):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"


@pytest.fixture(scope="module")
def base(model_of):
    return model_of(dtype=torch.bfloat16, **WIDE)


@pytest.fixture(scope="module")
def lora_run(base, pairs, tmp_path_factory):
    run = tmp_path_factory.mktemp("lora") / "run"
    train(run, "dpo", model=base, dataset=pairs, lora=True, seed=7, **DEFAULT_RATE)
    return run


def merged_by_peft(base, adapter, is_scorer=False):
    scorer = transformers.AutoModelForSequenceClassification
    model = scorer.from_pretrained(base, num_labels=1).float() if is_scorer else their_model(base)
    return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()


def held_by(model):
    shards = {name: Shard.whole(each) for name, each in model.named_parameters()}
    return {name: values for name, _, values in WeightMap(model).parts(shards)}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("recipe", ["full_finetune_single_device", "dpo", "kto", "grpo", "reward_model", "distill"])
def test_each_method_keeps_its_update_at_its_default_lr(base, model_of, chats, pairs, tmp_path, recipe, lora):
    settings = {"dataset": pairs, "max_steps": 4, "epochs": 4, "global_batch_size": 4}
    if recipe == "grpo":
        (tmp_path / "reward.py").write_text(REWARD)
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": tiny.chat(word)} for word in tiny.WORDS])
        section = {"rewards": [f"{tmp_path}/reward.py:even"], "group_size": 4, "max_new_tokens": 3}
        settings |= {"dataset": rows, "grpo": section}
    elif recipe == "distill":
        settings |= {"dataset": chats, "distill": model_of()}
    elif recipe == "full_finetune_single_device":
        settings |= {"dataset": chats}
    train(run := tmp_path / "run", recipe, model=base, lora=lora, save_every_n_steps=4, **settings, **DEFAULT_RATE)
    exact = merged_by_peft(base, run / "adapter", recipe == "reward_model") if lora else tensors(run / "step_4")
    assert {each.dtype for each in exact.values()} == {torch.float32}
    assert {each.dtype for each in tensors(run / "final").values()} == {torch.bfloat16}
    assert share_kept(tensors(base), exact, tensors(run / "final")) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_engines_model_keeps_its_update(model_of, tmp_path, dtype):
    base = model_of(dtype=dtype, **WIDE)
    with Engine.open(base, dtype="fp32", optimizer={"lr": 5e-6}) as engine:
        engine.forward_backward(engine.tokenize(tiny.chat_rows(4)))
        engine.optim_step()
        saved, exact = tensors(engine.save(tmp_path / "saved")), held_by(engine.model)
    assert share_kept(tensors(base), exact, nearest(exact, dtype)) < 0.5
    assert share_kept(tensors(base), exact, saved) == pytest.approx(1, abs=0.05)


def test_an_adapter_that_is_loaded_in_bf16_is_the_final_model(base, lora_run):
    exact = merged_by_peft(base, lora_run / "adapter")
    assert share_kept(tensors(base), exact, nearest(exact)) < 0.5
    assert_equal(held_by(SavedModel(str(lora_run / "adapter")).load("cpu", "bf16").model), tensors(lora_run / "final"))


@pytest.mark.parametrize("dtype", ["bf16", "mixed"])
def test_an_adapter_as_the_reference_is_the_final_model(base, lora_run, pairs, tmp_path, dtype):
    settings = {"model": base, "dataset": pairs, "dtype": dtype, "max_steps": 1, "global_batch_size": 2}
    adapter, final = (
        column(train(tmp_path / name, "dpo", **settings, dpo__reference=lora_run / name), "margin")
        for name in ("adapter", "final")
    )
    assert adapter == final != [0]


def test_an_fp32_checkpoint_keeps_its_update_in_bf16_and_other_models_get_no_noise(base, model_of, lora_run, tmp_path):
    exact, folder = merged_by_peft(base, lora_run / "adapter"), shutil.copytree(base, tmp_path / "fp32")
    save_file(exact, folder / "model.safetensors")
    with Engine.open(folder, dtype="bf16") as engine:
        for model in (engine.model, SavedModel(str(folder)).load("cpu", "bf16").model):
            assert share_kept(tensors(base), exact, held_by(model)) == pytest.approx(1, abs=0.05)
    checkpointer = FullModelHFCheckpointer(folder, output_dir=tmp_path / "out")
    assert_equal(tensors(checkpointer.save_checkpoint(checkpointer.load_checkpoint())), exact)
    for other in (model_of(**WIDE), model_of(dtype=torch.float16, **WIDE)):
        assert_equal(held_by(SavedModel(str(other)).load("cpu", "bf16").model), nearest(tensors(other)))


def test_the_files_are_the_same_on_one_and_two_ranks(model_of, chats, tmp_path):
    """Each job exports the weights of one checkpoint, since its own step changes no weight."""
    base = model_of(dtype=torch.bfloat16)
    jobs = {}
    for kind, lora in {"full": False, "lora": {"dora": True}}.items():
        settings = {"model": base, "dataset": chats, "lora": lora}
        train(tmp_path / kind, **settings, max_steps=1, save_every_n_steps=1, optimizer__lr=1e-4)
        settings |= {"resume_from_checkpoint": tmp_path / kind / "step_1", "max_steps": 1, "optimizer.lr": 1e-4}
        jobs[f"{kind} by rows"] = settings
        jobs[f"{kind} by columns"] = settings | {"parallel.tensor": 2}
    train_on_ranks(tmp_path, 2, jobs)
    for name in jobs:
        expected = tmp_path / name.split()[0] / "final"
        assert (tmp_path / name / "final/model.safetensors").read_bytes() == (
            expected / "model.safetensors"
        ).read_bytes()
