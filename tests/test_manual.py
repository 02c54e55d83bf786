"""Runs the examples in the contributors' pages of the manual."""

import runpy
import sys
from unittest import mock

import torch

from tests.support.manual import example
from tests.support.running import ROOT, SINGLE, overrides, their_model, tune


def test_requests_join_continue_and_are_cancelled(model_of, tmp_path):
    with mock.patch.object(sys, "argv", ["sample.py", str(model_of())]):
        names = runpy.run_path(str(example("sample.py", tmp_path, "architecture")))
    first, second, third = (names["generated"][names[name]] for name in ("first", "second", "third"))
    assert (len(first), len(third)) == (4, 4)
    assert 0 < len(second) < 4

    prompt, usable = names["prompt"], names["loaded"].chat_format.tokenizer.vocab_size
    logits = their_model(model_of())(torch.tensor([prompt + first + third])).logits
    assert logits[0, len(prompt) - 1 : -1, :usable].argmax(1).tolist() == first + third


def test_a_recipe_adds_a_weight_format_by_importing_it(model_of, chats, tmp_path):
    example("my_format.py", tmp_path, "models")
    (tmp_path / "mine.py").write_text("import my_format\n" + (ROOT / f"recipes/{SINGLE}.py").read_text())
    settings = {"model": model_of(), "dataset": chats, "lora.quantize_base": "half", "max_steps": 1}
    done = tune("run", "mine.py", *overrides(settings | {"output_dir": "run"}), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert '"half"' in (tmp_path / "run/adapter/adapter_base.json").read_text()
