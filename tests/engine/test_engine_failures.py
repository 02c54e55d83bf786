"""A step that fails leaves an Engine as it was before that step."""

import subprocess
import sys

import pytest
import torch

from tests.support import tiny
from tests.support.running import environment
from torchtune_neuron import Engine, UserError
from torchtune_neuron.engine.objectives import token_loss
from torchtune_neuron.utils.errors import TuneError

ROWS = tiny.chat_rows(8)


def failing(error, good_passes=0):
    passes = iter(range(good_passes))

    def objective(model, forest):
        loss = token_loss(model, forest)
        if next(passes, None) is None:
            raise error
        return loss

    return objective


def in_a_later_pass(engine, samples):
    engine.forward_backward(samples, failing(ValueError, good_passes=1))


def interrupted_in_a_second_call(engine, samples):
    engine.forward_backward(samples[:3], per="sample")
    engine.forward_backward(samples[3:], failing(KeyboardInterrupt), per="sample")


def in_backward(engine, samples):
    def hook(module, inputs, output):
        output.register_hook(lambda gradient: int("not a number"))

    with engine.model.layers[0].register_forward_hook(hook):
        engine.forward_backward(samples)


def not_finite(engine, samples):
    engine.forward_backward(samples[:1], lambda model, forest: model(forest).sum() * torch.nan)
    engine.optim_step()


def assert_no_trace_is_left(model, failures, **settings):
    def two_steps(before):
        with Engine.open(model, tokens_per_pass=1, optimizer={"lr": 1e-2}, **settings) as engine:
            samples, means = engine.tokenize(ROWS), []
            for _ in range(2):
                for failure in before:
                    with pytest.raises((ValueError, KeyboardInterrupt, TuneError), match=r"^$|not a number|not finite"):
                        failure(engine, samples)
                    with pytest.raises(UserError, match="Call forward_backward before"):
                        engine.optim_step()
                engine.forward_backward(samples)
                means.append(engine.optim_step())
            return means, engine.loss_scale

    assert two_steps(failures) == two_steps([])


FAILURES = [in_a_later_pass, interrupted_in_a_second_call, in_backward, not_finite]


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_step_leaves_no_trace(model_of, failure):
    assert_no_trace_is_left(model_of(), [failure], dtype="fp32")


def test_fp16_repeats_no_call_of_a_failed_step(model_of, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.engine.step._FIRST_LOSS_SCALE", 2.0**22)  # it overflows, and is repeated
    assert_no_trace_is_left(model_of(), FAILURES, dtype="fp16")


@pytest.mark.long
def test_a_failed_step_leaves_no_trace_on_two_ranks(model_of):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", __file__, model_of()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for parallel in ({"shard": 2}, {"shard": 2, "reshard_after_forward": False}, {"replicate": 2}, {"tensor": 2}):
        print(parallel, file=sys.stderr)
        assert_no_trace_is_left(sys.argv[1], FAILURES, dtype="fp32", parallel=parallel)
    with Engine.open(sys.argv[1], dtype="fp32", parallel={"pipeline": 2}) as staged:
        with pytest.raises(KeyboardInterrupt):
            staged.forward_backward(staged.tokenize(ROWS), failing(KeyboardInterrupt))
        with pytest.raises(UserError, match="Open a new Engine"):
            staged.forward_backward(staged.tokenize(ROWS))
    torch.distributed.destroy_process_group()
