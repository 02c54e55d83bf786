"""What GRPO's rewards are given, and what the built-in ones make of it."""

import json
from fractions import Fraction

import pytest
import torch
import transformers

from tests.support import real, tiny
from tests.support.running import train
from torchtune_neuron import UserError, finetune
from torchtune_neuron.config.named_code import names_of, require_importable
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.tokenizers import load_tokenizer
from torchtune_neuron.training.rl.built_in_rewards import exact_match, last_number, valid_json
from torchtune_neuron.training.rl.numbers import last_number_in
from torchtune_neuron.training.rl.rewards import Reward

ENDS_IN_PADDING = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<eos>{% endfor %}" + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("completion", "answer", "exact", "number"),
    [
        ("42", 42.0, 1, 1),
        ("42", "42.0", 1, 1),
        ("42.0", 42, 1, 1),
        ("7", "007", 0, 1),
        ("0.0000001", 1e-07, 1, 1),
        ("12345678901234567891", 12345678901234567890, 0, 0),
        ("1", True, 0, None),
        ("true", True, 1, None),
        ("0", 0, 1, 1),
        ("42", {"style": "rule 1", "ground_truth": "42"}, 1, 1),
        ("42", '{"ground_truth": [42.0], "level": 3}', 1, 1),
        ("Paris", ["Lutetia", "Paris"], 1, None),
        ("Rome", ["Lutetia", "Paris"], 0, None),
        ("41", ["41", "42"], 1, 1),
        ('["a","b"]', ["a", "b"], 1, None),
        ("Paris", '["Paris", "paris city"]', 1, None),
        ("Rome", '["Paris", "paris city"]', 0, None),
        ("41", "['41', '42']", 1, 1),
        ("1", "[1, 2]", 0, 1),
        ("[]", "[]", 1, None),
        ("Paris", {"text": ["in Paris", "Paris"], "answer_start": [0, 3]}, 1, None),
        ("Paris", [{"text": "in Paris", "answer_start": 0}, {"text": "Paris", "answer_start": 3}], 1, None),
        ("3", '{"text": ["1889"], "answer_start": [3]}', 0, 0),
        ("1889", '{"text": ["1889"], "answer_start": [3]}', 1, 1),
        ("Lutetia", {"value": "Paris", "aliases": ["Lutetia"], "type": "city"}, 1, None),
        ("city", {"value": "Paris", "aliases": ["Lutetia"], "type": "city"}, 0, None),
        ("1/2", 0.5, 0, 1),
        ("1/2", "3/2", 0, 0),
        ("2", r"\sqrt{2}", 0, None),
        ("x^2", 2, 0, 0),
        ("[1,2.0]", [1, 2], 1, 1),
        ("1", [1, 2], 0, 1),
        ('{"b": null, "a": 1}', {"a": 1, "b": None}, 1, None),
        ("42", tiny.chat("6 * 7", "<think>41?</think>42"), 1, 1),
        ("<think>41?</think>42", "42", 1, 1),
        ("<think>42</think>I give up", "42", 0, 0),
        ("<think>It is 42", "42", 0, 0),
        *[("", empty, None, None) for empty in (None, "", " ", [], [""], float("nan"), {"ground_truth": None})],
    ],
    ids=str,
)
def test_answers_are_matched_by_value(completion, answer, exact, number):
    assert (exact_match([completion], [answer]), last_number([completion], [answer])) == ([exact], [number])


NUMBERS = {
    "1/2": [r"\boxed{\frac{1}{2}}", r"$\dfrac12$", "2 / 4 of it", "½", "so 5e-1.", r"5 \times 10^{-1}", "50 × 10⁻²"],
    "-3/2": [r"-\frac{3}{2}", r"\frac{-3}{2}", "−1.5", "-1 1/2", r"-1\frac{1}{2}", "-1½", "x = -3/2", "(a) -1.5"],
    "1000": ["10^3", r"\$1{,}000", r"1,\!000", "1E+3", "$1,000/hour"],
    "72": [
        *("48/2 = <<48/2=24>>24\n#### 72", "**72**", "Step 1: **72**", "* 72", "_72_", "It's 72!", "Answer - 72"),
        *(r"72^\circ", r"72 \text{ cm}^2", "72 m²", "72%", "+72", "x^2 = 72", "(72)", "72 - a good guess", "72 in all"),
        *("It's a **72**", "**Step 2** 72", r"\boxed{72}", "1. Add\n2. 72", "The catalog 72", "72km/h"),
    ],
    None: [
        *(r"\sqrt{2}", r"\sqrt[3]{2}", "sqrt(2)", "√2", "x^2", "x^{-2}", "5²", "2^x", "2**3", "x_2", "f(2)", r"\log 2"),
        *(r"\frac{x}{2}", r"\frac{2}{x}", r"\frac{\sqrt{3}}{2}", r"\pi/2", r"2\pi", r"\frac{1}{2}\pi", "2x", "1/x"),
        *("x + 2", "x-2", "x^2 - 1", r"\sqrt{3}-1", "3 * 4", "2 + x", "1/0", "1e99999", "10^99999", "12/25/2020"),
    ],
}


@pytest.mark.parametrize(("value", "texts"), NUMBERS.items(), ids=list(map(str, NUMBERS)))
def test_the_last_number_is_read_by_value_and_a_formula_has_none(value, texts):
    assert {text: last_number_in(text) for text in texts} == dict.fromkeys(texts, value and Fraction(value))


def test_only_the_answer_has_to_be_json():
    assert valid_json(["<think>Hmm</think>{}", "<think>{}", "<think>{}</think>"]) == [1, 0, 0]


@pytest.mark.parametrize("has_schema", [False, True])
def test_built_in_rewards_get_the_answer_and_custom_ones_get_trls_format(tmp_path, monkeypatch, has_schema):
    model = tiny.write_model(tmp_path / "model", "llama", template=real.template("gemma4_v10"))
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    theirs.add_tokens(["<|channel>", "<channel|>"], special_tokens=True)
    if has_schema:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(theirs)
    theirs.save_pretrained(model)
    replies = [load_tokenizer(model).encode(f"<|channel>thought\nIs it 41?\n{x}") for x in ("<channel|>[42]", "[42]")]
    completions = [Completion(ids, [-1.0] * len(ids), "length") for ids in replies]
    monkeypatch.setattr("torchtune_neuron.engine.sampling.TrainedSampler.complete", lambda *_: [completions])
    seen = []

    def mine(completions, **others):
        seen.extend(completions)
        return [0.0, 0.0]

    rewards = ["exact_match", "last_number", "valid_json", mine]
    result = finetune(
        model,
        [{"prompt": tiny.chat("red"), "answer": [42]}],
        grpo={"rewards": rewards, "group_size": 2},
        chat_template_kwargs={"enable_thinking": True},
        output_dir=tmp_path / "run",
        device="cpu",
        dtype="fp32",
        max_steps=1,
    )
    lines = (result.output_dir / "rollouts.jsonl").read_text().splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [3, 0]
    if has_schema:
        from trl.chat_template_utils import parse_response

        assert seen[0] == [parse_response(theirs, replies[0], prefix=theirs.encode("<|turn>model\n"))]
    else:
        assert seen[0] == [{"role": "assistant", "content": theirs.decode(replies[0], skip_special_tokens=True)}]


class Constant:
    def __init__(self, value):
        self.value = value

    def score(self, completions):
        return [self.value] * len(completions)


def test_the_same_method_of_two_objects_gives_two_rewards(model_of, tmp_path):
    section = {"rewards": [Constant(1).score, Constant(10).score], "group_size": 2, "max_new_tokens": 1}
    result = finetune(model_of(), [{"prompt": "red"}], grpo=section, output_dir=tmp_path, device="cpu", max_steps=1)
    assert result.metrics[0]["reward"] == 11


def test_a_function_that_other_processes_would_not_find_is_refused():
    require_importable(names_of([valid_json, "last_number"], "grpo.rewards"), "grpo.rewards")
    with pytest.raises(UserError, match="cannot import"):
        require_importable(names_of([Constant(1).score], "grpo.rewards"), "grpo.rewards")


def test_a_reward_model_that_pads_with_its_end_token_scores_as_in_transformers(model_of, tmp_path):
    import peft

    base, (row,) = model_of(template=ENDS_IN_PADDING, pad_token_id=1), tiny.pair_rows(1)
    file, run = tiny.write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run"
    validated = tiny.write_rows(tmp_path / "val.jsonl", [held_out := tiny.pair_rows(2)[1]])
    lines = train(run, "reward_model", model=base, dataset=file, dataset_val=validated, lora=True, epochs=3)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained
    models = {
        "final": scorer(run / "final"),
        "adapter": peft.PeftModel.from_pretrained(scorer(base, num_labels=1), run / "adapter"),
    }
    chats = [tiny.chat(held_out["prompt"], held_out[side]) for side in ("chosen", "rejected")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    for name, model in models.items():
        theirs = model(**batch).logits[:, 0]
        reward = Reward.find(f"model:{run / name}", "cpu", "fp32").function
        assert reward([x[:1] for x in chats], [x[1:] for x in chats]) == pytest.approx(theirs.tolist(), abs=1e-4)
        loss = -torch.nn.functional.logsigmoid(theirs[0] - theirs[1]).item()
        assert lines[-1]["val_loss"] == pytest.approx(loss, abs=1e-4)
