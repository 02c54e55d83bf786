"""The manual's example of a custom module, which declares its own weight spec."""

import pytest

from tests.support.manual import example
from tests.support.running import assert_same_run, train

SWAPPED = {"modules": {"layers.*.mlp": "my_modules.StackedMLP"}}


@pytest.fixture(autouse=True)
def importable(tmp_path, monkeypatch):
    example("my_modules.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_custom_module_loads_saves_and_resumes_like_the_plain_model(model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats, "save_every_n_steps": 2}
    train(tmp_path / "plain", **job)
    train(tmp_path / "own", **job, **SWAPPED)
    train(tmp_path / "resumed", **job, resume_from_checkpoint=tmp_path / "own/step_2")
    for name in ("own", "resumed"):
        assert_same_run(tmp_path / name, tmp_path / "plain")
