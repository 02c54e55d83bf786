"""The dpo and distill recipes."""

import json
import math

import datasets
import pytest
import torch
import transformers
import trl

from tests.support import tiny
from tests.support.running import assert_same_run, column, tensors, their_model, train
from tests.support.sequences import gradients, prepared, summed_loss
from torchtune_neuron import UserError
from torchtune_neuron.training import preference

SGD = {"optimizer": {"_component_": "torch.optim.SGD", "lr": 1.0}, "clip_grad_norm": None, "lr_scheduler": "constant"}
# TRL also trains the newline that a template writes after the end token, so this one writes none.
TEMPLATE = tiny.TEMPLATE.replace("<|im_end|>{{ '\\n' }}", "<|im_end|>")


def step_taken(base, run):
    before, after = tensors(base), tensors(run / "final")
    return {name: before[name] - after[name] for name in before}


@pytest.mark.parametrize(("loss", "sft_weight", "count"), [("sigmoid", 0, 5), ("ipo", 0, 5), ("sigmoid", 0.3, 1)])
def test_loss_rewards_and_gradients_equal_trl(model_of, tmp_path, loss, sft_weight, count):
    policy, reference, rows = model_of(template=TEMPLATE), model_of(seed=1), tiny.pair_rows(count)
    section = {"loss": loss, "beta": 0.2, "reference": str(reference), "sft_weight": sft_weight}
    (line,) = train(
        tmp_path / "run",
        "dpo",
        model=policy,
        dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        dpo=section,
        **SGD,
    )

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    as_chats = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
    arguments = trl.DPOConfig(
        tmp_path / "trl", loss_type=[loss, "sft"], loss_weights=[1, sft_weight], beta=0.2, use_cpu=True, bf16=False,
        gradient_checkpointing=False, report_to=[],
    )  # fmt: skip
    theirs = trl.DPOTrainer(
        their_model(policy),
        their_model(reference),
        arguments,
        train_dataset=datasets.Dataset.from_list(as_chats),
        processing_class=transformers.AutoTokenizer.from_pretrained(policy),
    )
    expected = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)
    names = {"reward_chosen": "chosen", "reward_rejected": "rejected", "margin": "margins", "accuracy": "accuracies"}
    for ours, logged in names.items():
        assert line[ours] == pytest.approx(theirs._metrics["train"][f"rewards/{logged}"][0], abs=1e-4)
    torch.testing.assert_close(
        step_taken(policy, tmp_path / "run"), gradients(theirs.model, expected), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("loss", "key"),
    [(loss, "label_smoothing") for loss in ("ipo", "orpo")]
    + [(loss, "simpo_margin") for loss in ("sigmoid", "ipo", "orpo")],
)
def test_a_key_that_the_loss_does_not_read_is_refused(model_of, pairs, tmp_path, loss, key):
    with pytest.raises(UserError, match=f"dpo.loss={loss} does not use dpo.{key}"):
        train(tmp_path, "dpo", model=model_of(), dataset=pairs, dpo={"loss": loss, key: 0.1})


def test_simpo_is_its_formula_and_needs_no_reference(model_of, pairs, tmp_path):
    settings = {"model": model_of(), "dataset": pairs, "global_batch_size": 14}
    (line,) = train(tmp_path, "dpo", **settings, dpo={"loss": "simpo", "beta": 2.0, "simpo_margin": 0.7}, **SGD)
    theirs, data, losses = their_model(model_of()), prepared(**settings).data.train, []
    for pair in (data[index] for index in range(14)):
        chosen, rejected = (
            -summed_loss(lambda ids: theirs(ids).logits, [type(pair)([each])]) / len(each.targets)
            for each in pair.sequences
        )
        losses.append(-torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 0.7))
    expected = torch.stack(losses).mean()
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(step_taken(model_of(), tmp_path), gradients(theirs, expected), atol=1e-5, rtol=1e-3)
    assert not (tmp_path / "reference.safetensors").exists()


@pytest.mark.parametrize("kind", ["full", "bf16", "new adapter", "stored adapter"])
def test_the_first_loss_is_ln_2_and_training_prefers_the_chosen(model_of, chats, pairs, tmp_path, kind):
    settings = {"full": {}, "bf16": {"dtype": "bf16"}, "new adapter": {"lora.dropout": 0.3}}.get(kind)
    if settings is None:
        train(tmp_path / "sft", model=model_of(), dataset=chats, lora=True)
        settings = {"lora": {"init_from": str(tmp_path / "sft/adapter"), "dropout": 0.3}}
    lines = train(tmp_path / "run", "dpo", model=model_of(), dataset=pairs, dataset_val=0.2, epochs=4, **settings)
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (lines[0]["reward_chosen"], lines[0]["reward_rejected"]) == pytest.approx((0, 0), abs=1e-5)
    assert lines[0]["tokens_computed"] < 0.8 * lines[0]["tokens"]
    assert lines[-1]["accuracy"] == 1
    assert lines[-1]["val_margin"] > 0


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_resume_has_the_starting_weights_as_its_reference(model_of, pairs, tmp_path, monkeypatch, is_kept):
    job = {"model": model_of(), "dataset": pairs, "dataset_val": 0.2, "epochs": 2}
    train(tmp_path / "whole", "dpo", **job, save_every_n_steps=3)
    if is_kept:
        monkeypatch.setattr(preference, "_fill", None)
    else:
        (tmp_path / "whole/reference.safetensors").unlink()
    train(tmp_path / "resumed", "dpo", **job, resume_from_checkpoint=tmp_path / "whole/step_3")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 0)


def test_pairs_that_teach_nothing_are_counted_and_other_rows_refused(model_of, chats, tmp_path, caplog):
    shared = tiny.chat("cat", "red", "dog")
    rows = [
        *tiny.pair_rows(4),
        {"prompt": "cat", "chosen": "red", "rejected": "red"},
        {
            "chosen": [*shared, {"role": "assistant", "content": "red " * 90}],
            "rejected": [*shared, {"role": "assistant", "content": "blue"}],
        },
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    train(tmp_path / "a", "dpo", model=model_of(), dataset=file, max_seq_len=60, max_lost_share=0.5)
    assert "1 row dropped: its chosen and rejected answers are the same" in caplog.text
    assert "1 row dropped: no whole answer fits" in caplog.text
    with pytest.raises(UserError, match="needs 'chosen' and 'rejected'"):
        train(tmp_path / "b", "dpo", model=model_of(), dataset=chats)


def test_distillation_is_forward_kl_mixed_with_the_token_loss(model_of, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.backends.CPU.logits_per_chunk", 331 * 11)
    student, teacher = model_of("gemma2"), model_of("qwen2", hidden_size=64, vocab_size=340)
    settings = {"model": student, "dataset": chats, "max_steps": 1}
    (line,) = train(
        tmp_path, "distill", **settings, distill={"teacher": str(teacher), "ratio": 0.7, "temperature": 2.0}, **SGD
    )
    job, learner, master = prepared(**settings), their_model(student), their_model(teacher)
    samples, kl = [job.data.train[index] for index in job.batches.batch(1).samples], 0
    for (sequence,) in (sample.sequences for sample in samples):
        ids = torch.tensor(sequence.tokens.tolist())[None]
        ours, theirs = (
            (model(ids).logits[0, sequence.targets - 1, :331] / 2).log_softmax(-1) for model in (learner, master)
        )
        kl += 4 * torch.nn.functional.kl_div(ours, theirs.detach(), log_target=True, reduction="sum")
    expected = (0.7 * kl + 0.3 * summed_loss(lambda ids: learner(ids).logits, samples)) / line["tokens_trained"]
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert line["kl"] == pytest.approx(kl.item() / line["tokens_trained"], rel=1e-5)
    torch.testing.assert_close(step_taken(student, tmp_path), gradients(learner, expected), atol=1e-5, rtol=1e-3)


def test_a_student_comes_closer_to_its_teacher(model_of, chats, tmp_path):
    lines = train(
        tmp_path,
        "distill",
        model=model_of(),
        dataset=chats,
        distill={"teacher": str(model_of(seed=1)), "ratio": 1},
        lora=True,
        epochs=5,
    )
    assert column(lines, "kl")[-1] < 0.8 * column(lines, "kl")[0]


def test_an_adapter_as_the_teacher_is_refused_with_a_remedy_for_the_teacher(model_of, chats, tmp_path):
    (teacher := tmp_path / "adapter").mkdir()
    (teacher / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"The teacher .* is an adapter.*tune merge"):
        train(tmp_path / "run", "distill", model=model_of(), dataset=chats, distill={"teacher": str(teacher)})


def test_a_teacher_with_another_vocabulary_is_refused(model_of, chats, tmp_path):
    teacher = tiny.write_model(tmp_path / "teacher", "llama")
    content = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="a different vocabulary"):
        train(tmp_path / "run", "distill", model=model_of(), dataset=chats, distill=teacher)
