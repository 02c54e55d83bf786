"""Sampling from prompts with images during training, against transformers on the recorded completions."""

import base64
import io
import json

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.agents import rollouts
from tests.support.running import train, train_on_ranks
from tests.support.vision_models import hf_inputs, hf_processor, image_chat, picture, write_vision_model
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.cli import main
from torchtune_neuron.images import ImageSource

CODE = """
import PIL.Image

def varied(completion_ids, images, **others):
    assert all(PIL.Image.open(file).size == (37, 26) for files in images for file in files or ())
    return [sum(ids) % 7 for ids in completion_ids]

class Desk:
    def reset(self, **row):
        return " now"
"""
IMAGES = [[picture(0)], [picture(1)], []]  # the first two rows have the same token ids
RATE, GROUP = 0.05, 3
ONE_PLAIN_STEP = {
    "optimizer": {"_component_": "torch.optim.SGD", "lr": RATE},
    "clip_grad_norm": None,
    "lr_scheduler": "constant",
    "lr_scheduler.warmup_steps": 0,
    "global_batch_size": len(IMAGES),
    "max_steps": 1,
}


def data_url(image):
    image.save(content := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def write_job(folder, family):
    model = write_vision_model(folder / "model", family)
    # transformers fails on a placeholder without an image, so every special token ends a completion.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(300, 384)]}))
    (folder / "code.py").write_text(CODE)
    rows = [{"prompt": tiny.chat("red"), "images": list(map(data_url, own))} for own in IMAGES]
    return {"model": model, "dataset": tiny.write_rows(folder / "rows.jsonl", rows)} | ONE_PLAIN_STEP


def grpo(folder, **changes):
    return {"rewards": [f"{folder}/code.py:varied"], "group_size": GROUP, "max_new_tokens": 4} | changes


def their_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def their_log_probs(model, processor, line, question="red"):
    """Returns the log-probabilities of the whole vocabulary at each token of a line's completion."""
    images, new = IMAGES[line["row"]], torch.tensor([line["completion_ids"][:-1]], dtype=torch.int64)
    inputs = hf_inputs(processor, image_chat(question, images=len(images)), images, add_generation_prompt=True)
    assert inputs["input_ids"][0].tolist() == line["prompt_ids"]
    tails = {"input_ids": new, "attention_mask": new * 0 + 1, "token_type_ids": new * 0, "mm_token_type_ids": new * 0}
    inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
    return model(**inputs).logits[0, len(line["prompt_ids"]) - 1 :].log_softmax(1)


@pytest.mark.parametrize(
    ("family", "has_environment", "trains_tower"), [("qwen3_vl", False, False), ("gemma3", True, True)]
)
def test_a_grpo_step_equals_autograd_on_its_rollouts(tmp_path, family, has_environment, trains_tower):
    job, run = write_job(tmp_path, family), tmp_path / "run"
    section = grpo(tmp_path, **{"environment": f"{tmp_path}/code.py:Desk"} if has_environment else {})
    (metrics,) = train(run, "grpo", **job, grpo=section, vision__train_tower=trains_tower)
    model, processor, lines = their_model(job["model"]), hf_processor(job["model"]), rollouts(run)
    question = "red now" if has_environment else "red"
    log_probs = [
        their_log_probs(model, processor, line, question).gather(1, torch.tensor(line["completion_ids"])[:, None])
        for line in lines
    ]
    count = sum(map(len, log_probs))
    assert metrics["entropy"] == pytest.approx(-torch.cat(log_probs).mean().item(), abs=1e-5)  # as they were sampled
    (sum(line["advantage"] * own.sum() for line, own in zip(lines, log_probs, strict=True)) / count).backward()
    trained = dict(their_model(run / "final").named_parameters())
    for name, weight in model.named_parameters():
        is_frozen = ".visual." in name and "merger" not in name
        step = 0 if is_frozen or weight.grad is None else RATE * weight.grad
        torch.testing.assert_close(trained[name], weight + step, atol=2e-6, rtol=0)

    assert "base64" not in (run / "rollouts.jsonl").read_text()
    for line in (line for line in lines if IMAGES[line["row"]]):
        assert [line["messages"][0]["content"][0]["image"]] == line["images"]
        assert ImageSource.from_path(line["images"][0]).open().tobytes() == IMAGES[line["row"]][0].tobytes()


@pytest.mark.long
def test_grpo_on_two_ranks_equals_one(tmp_path):
    job = write_job(tmp_path, "qwen2_5_vl") | {"recipe": "grpo", "grpo": grpo(tmp_path), "epochs": 2, "max_steps": 2}
    train(tmp_path / "one", **job)
    train_on_ranks(tmp_path, 2, {"two": job})
    assert rollouts(tmp_path / "two") == rollouts(tmp_path / "one")
    one, two = (their_model(tmp_path / name / "final").state_dict() for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


def test_a_student_and_its_teacher_both_see_the_images(tmp_path):
    job, teacher = write_job(tmp_path, "qwen2_5_vl"), write_vision_model(tmp_path / "teacher", "qwen2_5_vl", seed=1)
    section = {"teacher": str(teacher), "on_policy": True, "max_new_tokens": 4, "temperature": 1.0}
    (metrics,) = train(tmp_path / "run", "distill", **job, distill=section)
    lines, processor = rollouts(tmp_path / "run"), hf_processor(teacher)
    assert all(len(line.get("images", ())) == len(IMAGES[line["row"]]) for line in lines)
    student_p, teacher_p = (
        torch.cat([their_log_probs(model, processor, line) for line in lines])
        for model in map(their_model, (job["model"], teacher))
    )
    assert metrics["loss"] == pytest.approx((student_p.exp() * (student_p - teacher_p)).sum(1).mean().item(), abs=1e-5)
    sampled = torch.tensor([token for line in lines for token in line["completion_ids"]])
    assert metrics["entropy"] == pytest.approx(-student_p.gather(1, sampled[:, None]).mean().item(), abs=1e-5)


def test_a_reward_model_sees_the_images_or_is_refused(tmp_path, model_of, monkeypatch, capsys):
    job = write_job(tmp_path, "gemma3")
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "red", "chosen": "cat", "rejected": "dog"}])
    for name, base in (("seeing", job["model"]), ("blind", model_of())):
        train(tmp_path / name, "reward_model", model=base, dataset=pairs, epochs=2, optimizer__lr=0.01)
    train(tmp_path / "run", "grpo", **job, grpo=grpo(tmp_path, rewards=[f"model:{tmp_path}/seeing"]))
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "seeing/final")
    processor = hf_processor(job["model"])
    for line in rollouts(tmp_path / "run"):
        images = IMAGES[line["row"]]
        inputs = hf_inputs(processor, image_chat("red", line["completion"], len(images)), images)
        assert line["reward"] == pytest.approx(judge(**inputs).logits.item(), abs=1e-5)
    monkeypatch.setattr(WeightMap, "load", lambda *arguments: pytest.fail("Weights were loaded."))
    with pytest.raises(UserError, match=r"which the reward model .*blind cannot see"):
        train(tmp_path / "refused", "grpo", **job, grpo=grpo(tmp_path, rewards=[f"model:{tmp_path}/blind"]))
    blind = f"model:{tmp_path}/blind"
    for command, *words in (
        ["generate", "--file", str(job["dataset"]), "--reward", blind],
        ["eval", str(job["dataset"]), f"grpo.rewards={blind}"],
    ):
        with pytest.raises(SystemExit):
            main([command, str(tmp_path / "run"), *words])
        assert "blind cannot see" in capsys.readouterr().err
