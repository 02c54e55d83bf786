"""KTO, ORPO and reward models, against TRL."""

import json
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.support import tiny
from tests.support.running import assert_same_run, column, tensors, their_model, train
from tests.support.sequences import gradients
from tests.training.test_preference import SGD, TEMPLATE, step_taken
from torchtune_neuron import UserError, load

ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}


def as_chats(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    chats = [{k: [{"role": roles[k], "content": v}] if k in roles else v for k, v in row.items()} for row in rows]
    return datasets.Dataset.from_list(chats)


def scorer(folder, **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager", **options
    )


def test_kto_equals_trl_where_one_micro_batch_is_the_step(model_of, tmp_path):
    policy = model_of(template=TEMPLATE)
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "label": n > 0} for n, x in enumerate(tiny.pair_rows(6))]
    settings = {
        "model": policy,
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", as_chats(rows).shuffle(seed=42)),  # as TRL pairs them
        "shuffle": False,
        "epochs": 3,
    }
    settings |= {
        "kto": {"beta": 0.2, "undesirable_weight": 1.5},
        "lr_scheduler": "constant",
        "lr_scheduler.warmup_steps": 0,
    }
    lines = train(tmp_path / "run", "kto", **settings, tokens_per_pass=1)
    arguments = trl.KTOConfig(
        tmp_path / "trl", beta=0.2, undesirable_weight=1.5, per_device_train_batch_size=6, num_train_epochs=3,
        learning_rate=1e-2, adam_epsilon=1e-4, lr_scheduler_type="constant", logging_steps=1, **ON_CPU,
    )  # fmt: skip
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
    theirs = trl.KTOTrainer(
        their_model(policy), their_model(policy), arguments, train_dataset=as_chats(rows), processing_class=tokenizer
    )
    theirs.train()
    assert max(column(lines, "kl")) > 1
    assert column(lines) == pytest.approx(column(theirs.state.log_history), abs=2e-4)
    torch.testing.assert_close(tensors(tmp_path / "run/final"), theirs.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_kto_reads_labels_as_people_write_them(model_of, tmp_path):
    pairs = tiny.pair_rows(3)
    rows = [(x["prompt"], x[side], side == "chosen") for x in pairs for side in ("chosen", "rejected")]
    spelled = zip(rows, ["TRUE", "False", "1", "0", "yes", " no"], strict=True)
    (tmp_path / "rows.csv").write_text(
        "Prompt;Completion;Label\n" + "".join(f"{a};{b};{c}\n" for (a, b, _), c in spelled)
    )
    for name, file in (("a", tmp_path / "rows.csv"), ("b", tiny.write_rows(tmp_path / "pairs.jsonl", pairs))):
        train(tmp_path / name, "kto", model=model_of(), dataset=file, epochs=2)
    assert_same_run(tmp_path / "a", tmp_path / "b", 0)
    for row, message in (({"label": "good?"}, "must be true or false"), ({}, "needs a 'label'")):
        file = tiny.write_rows(tmp_path / "bad.jsonl", [{"prompt": "a", "completion": "b", **row}])
        with pytest.raises(UserError, match=f"line 1: .*{message}"):
            train(tmp_path / "c", "kto", model=model_of(), dataset=file)


def test_orpo_equals_trl_on_each_pair(model_of, tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    # TRL adds the tokenizer's end token after a template's own.
    policy, rows = model_of(template=TEMPLATE.replace("<|im_end|>", "<eos>")), tiny.pair_rows(4)
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (line,) = train(tmp_path / "run", "dpo", model=policy, dataset=file, dpo={"loss": "orpo", "beta": 0.3}, **SGD)
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
    arguments = ORPOConfig(tmp_path / "trl", beta=0.3, remove_unused_columns=False, **ON_CPU)
    theirs = ORPOTrainer(their_model(policy), arguments, train_dataset=as_chats(rows), processing_class=tokenizer)
    expected = sum(theirs.compute_loss(theirs.model, theirs.data_collator([row])) for row in theirs.train_dataset) / 4
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        step_taken(policy, tmp_path / "run"), gradients(theirs.model, expected), atol=1e-4, rtol=1e-3
    )


def test_a_reward_models_step_equals_trls(model_of, tmp_path):
    rows = [row | {"margin": 0.2 * number} for number, row in enumerate(tiny.pair_rows(5))]
    settings = {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "reward_model.center_weight": 0.1}
    train(tmp_path / "first", "reward_model", model=model_of(), **settings)
    (line,) = train(tmp_path / "run", "reward_model", model=(start := tmp_path / "first/final"), **settings, **SGD)
    arguments = trl.RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.1, **ON_CPU)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    theirs = trl.RewardTrainer(scorer(start), arguments, train_dataset=as_chats(rows), processing_class=tokenizer)
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        step_taken(start, tmp_path / "run"), gradients(theirs.model, expected), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("family", "changes", "lora"),
    [("gemma2", {}, False), ("llama", {}, True), ("qwen3_moe", {}, True), ("gemma3", {"wrapped": True}, False)],
    ids=str,
)
def test_a_reward_model_loads_in_transformers_resumes_and_serves_grpo(model_of, pairs, tmp_path, family, changes, lora):
    base = model_of(family, **changes)
    settings = {"recipe": "reward_model", "model": base, "dataset": pairs, "lora": lora}
    train(run := tmp_path / "run", **settings, save_every_n_steps=2)
    train(tmp_path / "again", **settings, resume_from_checkpoint=run / "step_2")
    assert_same_run(tmp_path / "again", run, 0)
    final, report = scorer(run / "final", output_loading_info=True)
    assert not any(report.values()), report
    models = [final]
    if lora:
        with warnings.catch_warnings(action="error"):
            models.append(peft.PeftModel.from_pretrained(scorer(base, num_labels=1), run / "adapter"))
    section = {"rewards": f"model:{run / ('adapter' if lora else 'final')}", "group_size": 2, "max_new_tokens": 4}
    train(tmp_path / "grpo", "grpo", model=model_of(), dataset=pairs, grpo=section, max_steps=1)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(run / "final"), tiny.pair_rows(14)
    for line in map(json.loads, (tmp_path / "grpo/rollouts.jsonl").read_text().splitlines()):
        ids = tokenizer.apply_chat_template(
            tiny.chat(rows[line["row"]]["prompt"], line["completion"]), return_tensors="pt"
        )
        assert [each(ids["input_ids"]).logits.item() for each in models] == pytest.approx(
            [line["reward"]] * len(models), abs=1e-4
        )
    with pytest.raises(UserError, match="a reward model"):
        load(run).generate("red")
    with pytest.raises(UserError, match="Only the reward_model recipe"):
        train(tmp_path / "sft", model=run / "final", dataset=pairs)


def test_a_family_that_transformers_cannot_score_is_refused(model_of, pairs, tmp_path):
    with pytest.raises(UserError, match="no reward model of the type lfm2"):
        train(tmp_path, "reward_model", model=model_of("lfm2"), dataset=pairs)
