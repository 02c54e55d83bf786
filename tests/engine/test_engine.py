"""A custom training loop on an Engine, compared with the recipe and with transformers."""

import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from tests.support import tiny
from tests.support.manual import example
from tests.support.running import column, environment, tensors, their_model, train
from torchtune_neuron import Engine, UserError

ROWS = tiny.chat_rows(22)
ONE_PRINTS = "import os\nif os.environ.get('RANK') == '0': print = lambda *values: None\n"
AGAIN = """
import torch.distributed
from torchtune_neuron import finetune
assert not torch.distributed.is_initialized()
finetune(model=model, dataset=rows, max_steps=1, output_dir=f"{folder} again")
assert not torch.distributed.is_initialized()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_manuals_loop_equals_the_recipe(model_of, chats, tmp_path, ranks):
    settings = {"lora": True, "shuffle": False, "global_batch_size": 8, "lr_scheduler": "constant"}
    expected = train(tmp_path / "recipe", model=model_of(), dataset=chats, optimizer={"lr": 1e-3}, **settings)
    loop = example("loop.py", tmp_path, "python")
    assert len(loop.read_text().splitlines()) <= 20
    loop.write_text(ONE_PRINTS + loop.read_text() + AGAIN)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher * (ranks > 1), loop, model_of(), chats]
    done = subprocess.run([*command, tmp_path / "own"], capture_output=True, text=True, env=environment(), timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    *steps, (log_prob,) = (map(float, line.split()) for line in done.stdout.splitlines())
    tolerance = 1e-4 * (ranks > 1)
    wanted = [each for pair in zip(column(expected), column(expected, "grad_norm"), strict=True) for each in pair]
    assert [each for step in steps for each in step] == pytest.approx(wanted, rel=tolerance)
    torch.testing.assert_close(tensors(tmp_path / "own"), tensors(tmp_path / "recipe/adapter"), rtol=0, atol=tolerance)
    with Engine.open(tmp_path / "recipe/final", dtype="fp32") as engine:
        assert log_prob == pytest.approx(engine.log_probs(engine.tokenize(ROWS[1:2]))[0].sum().item(), rel=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_several_forward_backward_calls_equal_one(model_of, monkeypatch, dtype, tolerance):
    monkeypatch.setattr("torchtune_neuron.engine.step._FIRST_LOSS_SCALE", 2.0**24)  # it overflows, and is repeated
    results = []
    for cuts in ([0, 9], [0, 1, 5, 9]):
        with Engine.open(model_of(), dtype=dtype, optimizer={"lr": 1e-2, "eps": 1e-3}, clip_grad_norm=None) as engine:
            samples = engine.tokenize(ROWS)
            for _ in range(2):
                sums = [engine.forward_backward(samples[a:b])["loss"] for a, b in pairwise(cuts)]
                step = engine.optim_step()
            results.append([sum(sums), step["loss"], step["grad_norm"]])
            assert engine.loss_scale.value < 2**24
    assert results[1] == pytest.approx(results[0], rel=tolerance)


@pytest.mark.parametrize("packing", ["tree", "none"])
def test_log_probs_equal_transformers(model_of, packing):
    with Engine.open(model_of("gemma2"), dtype="fp32", packing=packing, tokens_per_pass=100) as engine:
        samples = engine.tokenize([*ROWS[:7], *tiny.pair_rows(2), ROWS[0]])
        found = engine.log_probs(samples)
    theirs = their_model(model_of("gemma2"))
    for sample, ours in zip(samples, found, strict=True):
        expected = []
        for sequence in sample.sequences:
            ids = torch.tensor(sequence.tokens).long()
            expected.append(theirs(ids[None]).logits[0].log_softmax(-1)[sequence.targets - 1, ids[sequence.targets]])
        torch.testing.assert_close(ours, torch.cat(expected), atol=1e-4, rtol=0)


def test_misuse_raises_a_clear_error(model_of, tmp_path):
    with pytest.raises(UserError, match="does not use 'max_steps'"), Engine.open(model_of(), max_steps=3):
        pass
    (tmp_path / "mine").write_text("kept")
    with Engine.open(model_of(), dtype="fp32") as engine:
        mistakes = {
            "before optim_step": engine.optim_step,
            r"tokenize\(rows\) creates them": lambda: engine.forward_backward(ROWS),
            "row 0: its columns": lambda: engine.tokenize([{"frage": "a"}]),
            "is not empty": lambda: engine.save(tmp_path),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(UserError, match=message):
                mistake()


def test_tokenize_accepts_the_option_that_its_error_suggests(model_of):
    rows = [{"prompt": "red", "completion": "cat", "label": 0}, {"prompt": "blue", "completion": "dog", "label": 1}]
    with Engine.open(model_of(), device="cpu", dtype="fp32") as engine:
        with pytest.raises(UserError, match=r"columns\.label"):
            engine.tokenize(rows)
        assert len(engine.tokenize(rows, columns={"label": ""})) == 2
