"""The grpo recipe: its update against TRL's, its rewards, and its promises about layouts and resuming."""

import json
import re
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl

from tests.support import tiny
from tests.support.running import assert_same_run, column, tensors, their_model, train, train_on_ranks
from torchtune_neuron import UserError, finetune
from torchtune_neuron.cli import main
from torchtune_neuron.training.rl import built_in_rewards

REWARDS = """
import asyncio

def even(completion_ids, **others):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

async def sometimes(completion_ids, number, **others):
    await asyncio.sleep(0)
    return [None if (ids[0] + n) % 3 == 0 else float(ids[0] % 5) for ids, n in zip(completion_ids, number)]

def same(completions, **others):
    return [0.1] * len(completions)

def raises(completions, number, **others):
    return [1 / (n - 2) for n in number]

def short(completions, **others):
    return [1.0]

def nan(completions, number, **others):
    return [float("nan") if n == 1 else 0.0 for n in number]

def needs(completions, solution, **others):
    return []
"""
ROWS = [{"prompt": tiny.chat(" ".join(tiny.WORDS[: 2 + number])), "number": number} for number in range(4)]
STOPS = [*range(1, 60)]  # so that a random model's completions end at many lengths


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    model = tiny.write_model(folder / "model", "gemma2")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    (folder / "rewards.py").write_text(REWARDS)

    def settings(*rewards, **grpo):
        named = [f"{folder}/rewards.py:{name}" for name in rewards or ["even"]]
        section = {"rewards": named, "group_size": 4, "max_new_tokens": 6} | grpo
        given = {"recipe": "grpo", "model": model, "dataset": folder / "rows.jsonl", "grpo": section}
        return given | {"global_batch_size": 4}

    tiny.write_rows(folder / "rows.jsonl", ROWS)
    return settings


def rollouts(output):
    return [json.loads(line) for line in (output / "rollouts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss": "grpo", "beta": 0.3, "temperature": 0.7}, {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7}),
        (
            {"loss": "dr_grpo", "scale_rewards": "none", "mask_truncated": True},
            {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        ),
        (
            {
                "updates_per_rollout": 2,
                "epsilon": 0.05,
                "epsilon_high": 0.1,
                "scale_rewards": "batch",
                "mask_truncated": True,
            },
            {
                "num_iterations": 2,
                "epsilon": 0.05,
                "epsilon_high": 0.1,
                "scale_rewards": "batch",
                "mask_truncated_completions": True,
            },
        ),
    ],
    ids=str,
)
def test_two_steps_equal_trls_on_the_same_completions(job, tmp_path, ours, theirs):
    settings = job("even", "sometimes", reward_weights=[2.0, 0.5], **ours)
    settings |= {"optimizer.lr": 3e-3, "lr_scheduler": "constant", "lr_scheduler.warmup_steps": 0, "shuffle": False}
    lines, sampled = train(tmp_path / "run", **settings, max_steps=2), rollouts(tmp_path / "run")
    assert {each["stop_reason"] for each in sampled} == {"stop", "length"}
    exec(REWARDS, functions := {})
    updates = theirs.get("num_iterations", 1)
    arguments = trl.GRPOConfig(
        tmp_path / "trl", per_device_train_batch_size=16, num_generations=4, max_completion_length=6, use_cpu=True,
        bf16=False, max_steps=2 * updates, learning_rate=3e-3, adam_epsilon=1e-4, lr_scheduler_type="constant",
        reward_weights=[2.0, 0.5], shuffle_dataset=False, gradient_checkpointing=False, report_to=[],
        save_strategy="no", **theirs,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        str(settings["model"]),
        [functions["even"], functions["sometimes"]],
        arguments,
        datasets.Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(settings["model"]),
    )
    for model in filter(None, (trainer.model, trainer.ref_model)):
        model.set_attn_implementation("eager")  # the others leave out the soft cap
    steps = iter([sampled[:16], sampled[16:]])

    def replay(prompt_ids, *arguments, **named):
        step = next(steps)
        assert prompt_ids == [each["prompt_ids"] for each in step]
        return [each["completion_ids"] for each in step], None, None

    with (
        mock.patch.object(trainer, "_generate_single_turn", replay),
        mock.patch.object(trainer, "eos_token_ids", STOPS),
    ):
        trainer.train()
    assert [each["advantage"] for each in sampled[16:]] == pytest.approx(list(trainer._logs["advantages"]), abs=1e-4)
    torch.testing.assert_close(
        their_model(tmp_path / "run/final").state_dict(), trainer.model.state_dict(), atol=3e-5, rtol=1e-4
    )
    assert max(column(lines, "sampler_gap")) < 1e-4
    assert (max(column(lines, "clipped")) > 0) == (updates > 1)


def test_grpo_raises_the_validation_reward(job, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": tiny.chat(x), "number": 0} for x in tiny.WORDS])
    settings = job(group_size=8) | {"dataset_val": held_out, "run_val_every_n_steps": 2}
    lines = train(tmp_path, **settings, max_steps=20, lr_scheduler="constant")
    rewards = column(lines, "val_reward")
    assert rewards[-1] > rewards[0] + 0.2
    assert len(rollouts(tmp_path)) == 20 * 4 * 8


def test_any_layout_and_any_resume_give_the_same_run(job, model_of, tmp_path):
    common = {"max_steps": 3, "global_batch_size": 2, "save_every_n_steps": 2, "optimizer.lr": 1e-3}
    jobs = {
        "full": job(beta=0.1, updates_per_rollout=2) | common,
        "lora": job(beta=0.1) | common | {"lora.quantize_base": True, "model": model_of("qwen3_5_moe")},
    }
    train_on_ranks(tmp_path, 3, jobs)  # one rank has no prompt
    for name, settings in jobs.items():
        train(alone := tmp_path / f"{name} alone", **settings)
        train(resumed := tmp_path / f"{name} resumed", **settings, resume_from_checkpoint=alone / "step_2")
        assert_same_run(tmp_path / name, alone, 2e-4)
        assert_same_run(resumed, alone, 0)
        assert rollouts(tmp_path / name) == rollouts(resumed) == rollouts(alone)


@pytest.mark.parametrize("dtype", ["bf16", "mixed", "fp16"])
def test_16_bit_runs_sample_from_the_model_that_they_train(job, tmp_path, dtype):
    lines = train(tmp_path, **job(updates_per_rollout=2), max_steps=2, dtype=dtype)
    assert max(column(lines, "sampler_gap")) < 0.03
    assert len(rollouts(tmp_path)) == 2 * 16


def test_tied_rewards_warn_and_change_no_weight(job, tmp_path, caplog):
    (line,) = train(tmp_path, **job("same", group_size=3), max_steps=1)
    assert "within every group are equal" in caplog.text
    assert (line["tied_groups"], line["grad_norm"], line["rewards/same"]) == (1, 0, pytest.approx(0.1))
    torch.testing.assert_close(tensors(tmp_path / "final"), tensors(job()["model"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("raises", r"rewards.py:raises failed on row 2: ZeroDivisionError.*rewards.py, line \d+"),
        ("short", r"rewards.py:short returned 1 values for the 16 completions of row"),
        ("nan", "rewards.py:nan returned nan for a completion of row 1"),
        ("needs", "needs 'solution', but no row has that column"),
        ("evens", "no function 'evens'. Did you mean 'even'"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(job, tmp_path, reward, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, **job(reward))


def test_rewards_get_what_trl_gives_them(job, tmp_path):
    rows = [{"prompt": "red", "solution": {"a": [1]}}, {"messages": tiny.chat("cat", "dog 7"), "level": 2}]
    seen = {}

    def spy(prompts, log_metric, log_extra, **others):
        seen.update(others, prompts=prompts)
        log_metric("own", 3)
        log_extra("note", ["x"] * len(prompts))
        return [0.0] * len(prompts)

    section = {"rewards": [spy, "last_number", "regex:^.{0,3}$"], "group_size": 2, "max_new_tokens": 3}
    result = finetune(job()["model"], rows, grpo=section, shuffle=False, device="cpu", output_dir=tmp_path)
    assert seen["prompts"][1:3] == ["red", tiny.chat("cat")]
    texts = [each["completion"] for each in rollouts(tmp_path)]
    assert seen["completions"][1:3] == [texts[1], [{"role": "assistant", "content": texts[2]}]]
    assert (seen["solution"][1:3], seen["level"][1:3], seen["answer"][2]) == ([{"a": [1]}, None], [None, 2], "dog 7")
    assert (seen["trainer_state"].global_step, result.metrics[0]["rewards/own"], rollouts(tmp_path)[0]["note"]) == (
        0,
        3,
        "x",
    )


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "value"),
    [
        ("last_number", "It is $1,200.00.", "12 * 100\n#### 1200", 1),
        ("last_number", "pages 3-4", 4, 1),
        ("last_number", "so -$4", "-4", 1),
        ("last_number", "so -4", 4, 0),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "about .5", 0.5, 1),
        ("last_number", "none", "3", 0),
        ("last_number", "3", "no number", None),
        ("exact_match", [{"role": "assistant", "content": " a\n"}], "a", 1),
        ("exact_match", "A", "a", 0),
        ("valid_json", ' {"a": [1]}', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", "[" * 100_000, None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_rewards(reward, completion, answer, value):
    assert getattr(built_in_rewards, reward)([completion], *[[answer]] * (reward != "valid_json")) == [value]


def test_tune_data_shows_the_prompts_as_they_are_sampled_from(job, capsys):
    main(["data", f"model={job()['model']}", f"dataset={job()['dataset']}", "grpo.rewards=valid_json", "--json"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job()["model"])
    expected = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in ROWS]
    assert [json.loads(line)["input_ids"] for line in capsys.readouterr().out.splitlines()] == expected


def test_the_plan_counts_the_kv_cache(job, capsys):
    def plan(*settings):
        main(
            [
                "plan",
                f"model={job()['model']}",
                f"dataset={job()['dataset']}",
                "grpo.rewards=[rewards.py:even]",
                "device=cpu",
                "dtype=fp32",
                "--json",
                *settings,
            ]
        )
        return json.loads(capsys.readouterr().out)

    short, long = plan("grpo.max_new_tokens=100"), plan("grpo.max_new_tokens=400")
    keys_and_values = 4 * 8 * 300 * 2 * 2 * 16 * 4  # prompts, group, tokens, k and v, heads, size, bytes
    # One of the two layers has a sliding window, so its cache does not grow. The rest is for attention's scores.
    assert keys_and_values < long["cache"] - short["cache"] < 1.25 * keys_and_values
    tight = plan("grpo.max_new_tokens=400", "hardware.memory_gib=0.005")
    assert tight["cache"] < tight["peak_memory"] <= tight["memory_available"] < long["cache"] * 1.1


@pytest.mark.parametrize("settings", [{"packing": "concat"}, {"parallel.tensor": 2}, {"grpo.group_size": 1}], ids=str)
def test_unsupported_settings_are_refused(job, tmp_path, settings):
    with pytest.raises(UserError, match=re.escape(next(iter(settings)))):
        train(tmp_path, **job() | settings)
