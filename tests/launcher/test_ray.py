"""A real local Ray, with two workers."""

import re

import pytest

from tests.support.running import DISTRIBUTED, ROOT, assert_same_run, overrides, train_on_ranks, tune

pytestmark = pytest.mark.xdist_group("ray")
DIES_ONCE = """
import os, pathlib, ray.train
from torchtune_neuron.training import Step, metrics

def update(step, original=Step.update):
    mark = pathlib.Path("{folder}/killed")
    if step.number == 4 and os.environ.get("RANK") == "1" and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    original(step)

Step.update = update
"""


def on_ray(recipe, **settings):
    # Half a core each leaves room for two workers on any machine.
    return tune("run", recipe, *overrides({"ray.workers": 2, "ray.resources_per_worker": {"CPU": 0.5}} | settings))


def test_a_killed_worker_recovers_to_torchruns_result(model_of, chats, tmp_path):
    job = {"model": model_of("gemma"), "dataset": chats, "dataset_val": 0.2, "epochs": 2, "save_every_n_steps": 2}
    recipe = tmp_path / "mine.py"
    recipe.write_text(DIES_ONCE.format(folder=tmp_path) + (ROOT / f"recipes/{DISTRIBUTED}.py").read_text())
    done = on_ray(recipe, **job, output_dir=tmp_path / "ray")
    assert done.returncode == 0, done.stderr[-5000:]
    assert (tmp_path / "killed").exists()
    assert set(re.findall(r"\(ip=([\d.]+)", done.stderr)) == {"127.0.0.1"}
    assert "State API" not in done.stderr
    assert re.search(r"Resuming from \S+step_2", done.stderr)
    assert re.search(r"Ray's last report: step 6, .*val_loss", done.stderr)
    train_on_ranks(tmp_path, 2, {"torchrun": job})
    assert_same_run(tmp_path / "ray", tmp_path / "torchrun", 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ray.resources_per_worker": {"CPU": 10_000}}, "ray.workers=2 with {'CPU': 10000.0} each do not fit"),
        ({"lora.targets": ["qq_proj"]}, "matches no layer"),
    ],
    ids=["too many cores", "a mistake in the config"],
)
def test_a_refusal_is_the_last_message(model_of, chats, tmp_path, settings, message):
    done = on_ray(DISTRIBUTED, model=model_of(), dataset=chats, output_dir=tmp_path, **settings)
    assert done.returncode == 2, done.stderr[-5000:]
    assert message in done.stderr.strip().splitlines()[-1]
