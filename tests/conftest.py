import gc
import os
import sys

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("WANDB_MODE", "offline")

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support import forking, installs, quick, tiny  # noqa: E402

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the cases marked `long`")
    parser.addoption("--quick", action="store_true", help="one case of each test, and none that starts a process")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    kept = [item for item in items if config.getoption("long") or not item.get_closest_marker("long")]
    if config.getoption("quick"):
        kept = quick.chosen(kept)
        quick.skip_tests_that_start_processes()
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    for item in items:  # tests that share a module's fixture go to one worker, so that it is built once
        fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
        if any(fixture.scope == "module" for fixture in fixtures) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    installs.wait_for_those_of(item)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freezes the million objects that imports create, which the garbage collector would otherwise keep scanning."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def forked_children(monkeypatch):
    """Makes child `tune` processes, such as a sweep's, start as forks that have torch imported already."""
    monkeypatch.setattr(sys, "executable", forking.python())
    for name, value in forking.VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TORCHTUNE_NEURON_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Returns a function that writes a family's tiny checkpoint with transformers, once. Tests must not change it."""
    made = {}

    def get(family="llama", **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = tiny.write_model(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return get


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.chat_rows(22))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.pair_rows(14))


@pytest.fixture(autouse=True)
def info_is_captured(caplog):
    caplog.set_level("INFO", "torchtune_neuron")
