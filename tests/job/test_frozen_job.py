"""Nothing in a Job changes once the Job is made."""

import copy
import pickle
from dataclasses import FrozenInstanceError, dataclass
from functools import cached_property

import pytest

from tests.support.running import overrides, train
from torchtune_neuron.config import Config, DistillConfig, load_config
from torchtune_neuron.config.typed import unstructure
from torchtune_neuron.job import job as jobs
from torchtune_neuron.job.job import Job, prepare, settle_lr


def contents(value):
    """Converts everything reachable from a value to plain data, except for cached properties and private fields."""
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [contents(item) for item in value]
    if isinstance(value, set | frozenset):
        return set(value)
    if type(value).__module__.startswith("torchtune_neuron") and hasattr(value, "__dict__"):
        lazy = {name for name in vars(value) if isinstance(getattr(type(value), name, None), cached_property)}
        return {name: contents(item) for name, item in vars(value).items() if name not in lazy and name[0] != "_"}
    return value


@pytest.fixture
def asked(model_of, chats):
    settings = {"model": model_of(), "dataset": [str(chats)] * 2, "distill": model_of(), "lora": True}
    settings |= {"chat_template_kwargs": {"names": ["a"]}, "optimizer.groups": [{"match": "*q_proj*"}]}
    return load_config(DistillConfig, None, overrides(settings))


@pytest.mark.parametrize(
    "change",
    [
        lambda job: setattr(job.config, "seed", 1),
        lambda job: delattr(job.config, "seed"),
        lambda job: setattr(job.config.optimizer, "lr", 1.0),
        lambda job: setattr(job.config.distill, "ratio", 1.0),
        lambda job: setattr(job.config.dataset[1], "weight", 2.0),
        lambda job: job.config.lora.targets.append("lm_head"),
        lambda job: job.config.chat_template_kwargs["names"].clear(),
        lambda job: setattr(job.selection.groups[0], "lr_scale", 2.0),
        lambda job: job.method.default_lr.update(lora=1.0),
        lambda job: job.frozen_models.pop("teacher"),
        lambda job: job.prompting.columns.update(prompt="a"),
        lambda job: setattr(job.chat_format, "padding", 3),
        lambda job: job.chat_format.variables["names"].append("b"),
        lambda job: job.chat_format.tokenizer.add_tokens(["<new>"], special=True),
    ],
)
def test_a_job_refuses_changes(asked, change):
    job = prepare(asked).job
    with pytest.raises((FrozenInstanceError, TypeError), match=r"read-only|in use"):
        change(job)


def test_the_users_config_and_copies_of_the_jobs_can_be_changed(asked):
    config = prepare(asked).job.config
    for each in (asked, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        each.dataset[0].weight = 2.0
        each.chat_template_kwargs["names"].append("b")
    assert (config.dataset[0].weight, config.chat_template_kwargs) == (1.0, {"names": ["a"]})
    assert type(unstructure(config)["chat_template_kwargs"]["names"]) is list


def test_settle_lr_gives_a_new_job(model_of, chats):
    class SmallWeights:
        def on_main(self, measure):
            return 0.001

    job = prepare(load_config(Config, None, [f"model={model_of()}", f"dataset={chats}"])).job
    settled = settle_lr(job, SmallWeights())
    assert (job.config.optimizer.lr, job.lr_is_provisional) == (3e-4, True)
    assert (settled.config.optimizer.lr, settled.lr_is_provisional) == (2e-5, False)


def test_no_job_changes_during_a_run(model_of, chats, tmp_path, monkeypatch):
    made = []

    def recorded(**fields):
        made.append((job := Job(**fields), contents(job)))
        return job

    monkeypatch.setattr(jobs, "Job", recorded)
    settings = {"model": model_of(), "dataset": chats, "dataset_val": 0.2, "added_tokens": ["<new>"], "max_steps": 2}
    train(tmp_path / "first", **settings, lora=True, optimizer__lr=...)
    train(tmp_path / "second", **settings, lora__init_from=tmp_path / "first/adapter")
    assert len(made) == 2
    for job, before in made:
        assert contents(job) == before


def test_a_key_that_a_recipe_redeclares_does_not_turn_on_the_built_in_feature(model_of, chats):
    @dataclass(kw_only=True)
    class Own(Config):
        fp8: str = "e5m2"
        router_loss_weight: float = 0.5

    given = [f"model={model_of()}", f"dataset={chats}"]
    own, ours = (prepare(load_config(each, None, [*given, "router_loss_weight=0.1"])).job for each in (Own, Config))
    assert (own.fp8, own.router_loss_weight, ours.router_loss_weight) == (False, 0.0, 0.1)
