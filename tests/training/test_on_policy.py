"""On-policy distillation: its update against TRL's, its records, and its promises about layouts and resuming."""

import json
import re
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl

from tests.support import simulated_gpu, tiny
from tests.support.running import ROOT, assert_same_run, column, overrides, their_model, train, train_on_ranks
from torchtune_neuron import UserError
from torchtune_neuron.config import DistillConfig, load_config
from torchtune_neuron.launcher.ranking import measure_for

ROWS = [{"prompt": tiny.chat(" ".join(tiny.WORDS[: 2 + number]))} for number in range(4)]
STOPS = [*range(1, 60)]  # so that a random model's completions end at many lengths
STEADY = {"lr_scheduler": "constant", "lr_scheduler.warmup_steps": 0}


@pytest.fixture(scope="module")
def job(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("on_policy")
    student = tiny.write_model(folder / "student", "gemma2")
    (student / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    rows = tiny.write_rows(folder / "rows.jsonl", ROWS)
    held_out = tiny.write_rows(folder / "held_out.jsonl", [{"prompt": tiny.chat(word)} for word in tiny.WORDS[:9]])

    def settings(validated=False, **distill):
        section = {"teacher": str(model_of("qwen2", hidden_size=64)), "on_policy": True, "max_new_tokens": 6} | distill
        given = {"recipe": "distill", "model": student, "dataset": rows, "distill": section, "global_batch_size": 4}
        return given | ({"dataset_val": held_out} if validated else {})

    return settings


def rollouts(output):
    return [json.loads(line) for line in (output / "rollouts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_two_steps_equal_trls_on_the_same_completions(job, tmp_path, monkeypatch, temperature):
    monkeypatch.setattr("torchtune_neuron.backends.CPU.logits_per_chunk", 331 * 5)
    settings = job(temperature=temperature) | STEADY | {"optimizer.lr": 3e-3, "shuffle": False}
    lines, sampled = train(tmp_path / "run", **settings, max_steps=2), rollouts(tmp_path / "run")
    assert {each["stop_reason"] for each in sampled} == {"stop", "length"}
    assert [(each["step"], each["row"]) for each in sampled] == [(step, row) for step in (1, 2) for row in range(4)]
    arguments = trl.DistillationConfig(
        tmp_path / "trl", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_completion_length=6,
        temperature=temperature, use_cpu=True, bf16=False, max_steps=2, learning_rate=3e-3, adam_epsilon=1e-4,
        lr_scheduler_type="constant", shuffle_dataset=False, gradient_checkpointing=False, logging_steps=1,
        report_to=[], save_strategy="no",
    )  # fmt: skip
    trainer = trl.DistillationTrainer(
        their_model(settings["model"]),
        their_model(settings["distill"]["teacher"]),
        arguments,
        datasets.Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(settings["model"]),
    )
    steps = iter([sampled[:4], sampled[4:]])

    def replay(prompt_ids, images):
        step = next(steps)
        assert prompt_ids == [each["prompt_ids"] for each in step]
        return [each["completion_ids"] for each in step]

    with mock.patch.object(trainer, "_generate_single_turn", replay):
        trainer.train()
    for name in ("loss", "grad_norm"):
        assert column(lines, name) == pytest.approx(column(trainer.state.log_history, name), rel=1e-4)
    torch.testing.assert_close(
        their_model(tmp_path / "run/final").state_dict(), trainer.model.state_dict(), atol=3e-5, rtol=1e-4
    )


def test_the_held_out_kl_falls_with_lora_and_a_padded_teacher(job, model_of, tmp_path):
    settings = job(validated=True, teacher=str(model_of("qwen2", hidden_size=64, vocab_size=340)))
    lines = train(tmp_path, **settings, **STEADY, lora=True, max_steps=12, run_val_every_n_steps=1)
    assert column(lines, "val_kl") == column(lines, "val_loss")
    assert column(lines, "val_kl")[-1] < 0.9 * column(lines, "val_kl")[0]
    assert len(rollouts(tmp_path)) == 12 * 4


def test_validation_samples_the_same_answers_whatever_the_step_and_batch_size(job, tmp_path):
    settings = job(validated=True) | {"optimizer.lr": 0, "max_steps": 2, "run_val_every_n_steps": 1}
    found = column(train(tmp_path / "4", **settings), "val_kl")
    found += column(train(tmp_path / "3", **settings | {"global_batch_size": 3}), "val_kl")
    assert found == pytest.approx([found[0]] * 4, rel=1e-5)
    first, second = ([each["completion_ids"] for each in rollouts(tmp_path / "4") if each["step"] == n] for n in (1, 2))
    assert sorted(first) != sorted(second)


def test_two_ranks_and_a_resume_give_the_same_run(job, tmp_path):
    common = {"max_steps": 3, "global_batch_size": 3, "save_every_n_steps": 2, "optimizer.lr": 1e-3}
    jobs = {"full": job(validated=True) | common, "lora": job() | common | {"lora": True}}
    train_on_ranks(tmp_path, 2, jobs)  # the second step has one prompt, so a rank has none
    for name, settings in jobs.items():
        train(alone := tmp_path / f"{name} alone", **settings)
        train(resumed := tmp_path / f"{name} resumed", **settings, resume_from_checkpoint=alone / "step_2")
        assert_same_run(tmp_path / name, alone, 2e-4)
        assert_same_run(resumed, alone, 0)
        assert rollouts(tmp_path / name) == rollouts(resumed) == rollouts(alone)


def test_a_step_that_overflows_in_fp16_is_recorded_once(job, tmp_path, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.engine.step._FIRST_LOSS_SCALE", 2.0**24)
    lines = train(tmp_path, **job(), max_steps=2, dtype="fp16")
    sampled = rollouts(tmp_path)
    assert [each["step"] for each in sampled] == [1] * 4 + [2] * 4
    assert sum(column(lines, "tokens_trained")) == sum(len(each["completion_ids"]) for each in sampled)


@pytest.mark.skipif(not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS)
def test_a_gpu_gives_the_cpus_run(job, model_of, tmp_path):
    settings = job(max_new_tokens=3) | {"model": model_of(), "max_steps": 2, "global_batch_size": 2, "compile": False}
    train(tmp_path / "cpu", **settings)
    simulated_gpu.on_gpu("h100", train, tmp_path / "cuda", **settings, device="cuda")
    assert rollouts(tmp_path / "cuda") == rollouts(tmp_path / "cpu")
    assert_same_run(tmp_path / "cuda", tmp_path / "cpu", 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill.ratio": 0.9}, "Remove distill.ratio"),
        ({"distill.on_policy": False}, "Add distill.on_policy=true"),
        ({"packing": "concat"}, "packing=concat"),
        ({"global_batch_size": ..., "global_batch_tokens": 64}, "global_batch_tokens"),
        ({"dataset.streaming": True, "max_steps": 1}, "cannot stream"),
        ({"recipe": ROOT / "tests/released/24f3eff/recipes/distill.py"}, "does not sample its own"),
    ],
)
def test_unsupported_settings_are_refused(job, tmp_path, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train(tmp_path, **job() | settings)


def test_a_sweep_ranks_runs_only_if_their_kl_means_the_same():
    def measure(key, *values):
        settings = {"model": "m", "dataset": "d", "distill.teacher": "t", "distill.on_policy": True}
        configs = [load_config(DistillConfig, None, overrides(settings | {key: value})) for value in values]
        return measure_for([key], configs, has_one_validation=True).name

    assert measure("optimizer.lr", 1e-3, 1e-4) == "val_loss"
    assert measure("distill.temperature", 1, 2) is None
    assert measure("distill.on_policy", False, True) is None
