"""`tune run` in processes of its own: signals, failures and locks."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support import forking
from tests.support.faults import recipe_with
from tests.support.running import DISTRIBUTED, assert_same_run, command, environment, overrides, train, tune
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.run_folder import RunFolder


@pytest.fixture(scope="module")
def job(model_of, chats):
    return {"model": model_of("gemma"), "dataset": chats, "epochs": 2}


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("whole"), **job)
    return folder


def start(*arguments, python=None, **variables):
    words = [python or forking.python(), *command("run", *arguments)[1:]]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment(**variables))


def wait_for(path, process):
    give_up = time.monotonic() + 200
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < give_up
        time.sleep(0.05)


def test_two_nodes_on_loopback(job, whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    nodes = [
        start(*flags, f"--node_rank={node}", DISTRIBUTED, *overrides(job | {"output_dir": tmp_path})) for node in (0, 1)
    ]
    logs = [node.communicate(timeout=300)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], logs
    assert "Layout: shard 2" in logs[0]
    assert_same_run(tmp_path, whole)


@pytest.mark.long
def test_a_pods_rank_variable_is_its_node_rank(job, whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    settings = overrides(job | {"output_dir": tmp_path / "pods", "hardware.devices": 2})
    nodes = [start(DISTRIBUTED, *settings, RANK=rank, **pod) for rank in "01"]
    logs = [node.communicate(timeout=300)[1] for node in nodes]
    assert "Layout: shard 4" in logs[0], logs
    assert_same_run(tmp_path / "pods", whole)


def test_a_preset_rank_does_not_overrule_torchruns_flags(job, tmp_path):
    alone = tune(
        "run", "--nproc_per_node", 2, DISTRIBUTED, *overrides(job | {"output_dir": tmp_path / "one"}), RANK="3"
    )
    assert "Layout: shard 2" in alone.stderr


@pytest.mark.parametrize(
    "python",
    [sys.executable, pytest.param(os.environ.get("XLA_PYTHON"), marks=pytest.mark.long)],
    ids=["torch 2.13", "torch 2.9"],
)
def test_sigterm_waits_for_a_save_slower_than_torchruns_30_seconds_and_any_collective(job, whole, tmp_path, python):
    """Collectives time out after 25 s here, in every group that has no timeout of its own."""
    if not python:
        pytest.skip("XLA_PYTHON is not set")
    slow = f"""
import datetime, torch.distributed
torch.distributed.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=25)
def wait(step):
    if step.number == 3:
        open("{tmp_path}/third", "w").close()
        while not step._should_stop.__self__.received:
            time.sleep(0.05)
before(Step, "update", wait)
delays = [33] * IS_LAST
def dawdle(*arguments):
    if delays:
        time.sleep(delays.pop())
        open("{tmp_path}/slept", "w").close()
before(writing, "_write_at", dawdle)
"""
    settings = overrides(job | {"output_dir": tmp_path / "run", "hardware.devices": 2})
    process = start(recipe_with(tmp_path, slow), *settings, python=python)
    wait_for(tmp_path / "third", process)
    with pytest.raises(UserError, match="Another run is writing"):
        train(tmp_path / "run", **job, resume_from_checkpoint=True)
    process.terminate()
    log = process.communicate(timeout=200)[1]
    assert process.returncode == 143
    assert log.count("Stopped after step 3") == 1, log
    assert "Traceback" not in log
    assert os.path.exists(tmp_path / "slept")
    assert list(RunFolder(tmp_path / "run").checkpoints()) == [3]
    train(tmp_path / "run", **job, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raise ZeroDivisionError('the real cause')", 1, "ZeroDivisionError: the real cause"),
        ("raise UserError('the real cause')", 2, "error: the real cause"),
    ],
    ids=["a bug", "a mistake"],
)
def test_an_error_on_one_rank_ends_all_ranks_and_is_the_only_message(job, tmp_path, fault, status, message):
    """The other rank would sleep for longer than this test waits."""
    code = f"""
def fail(step, sums):
    if step.number == 2:
        time.sleep(1000 * (not IS_LAST))
        {fault}
before(Step, "backward", fail)
"""
    done = tune(
        "run", "--nproc_per_node", 2, recipe_with(tmp_path, code), *overrides(job | {"output_dir": tmp_path / "run"})
    )
    assert done.returncode == status
    assert done.stderr.strip().endswith(message), done.stderr
    assert done.stderr.count("Traceback") == (status == 1)
    assert not RunFolder(tmp_path / "run").checkpoints()


def test_a_rank_killed_in_a_save_leaves_the_last_checkpoint_and_no_lock(job, whole, tmp_path):
    kill = f"""
def die(*arguments):
    if IS_LAST and os.path.exists("{tmp_path}/run/step_2"):
        os.kill(os.getpid(), 9)
before(writing, "_write_at", die)
"""
    settings = job | {"output_dir": tmp_path / "run", "save_every_n_steps": 2, "keep_last_n": 1}
    done = tune("run", "--nproc_per_node", 2, recipe_with(tmp_path, kill), *overrides(settings))
    assert done.returncode == 1
    assert done.stderr.strip().endswith(
        f"Rank 1 was killed by {signal.SIGKILL.name}. The system does that when memory runs out."
    )
    assert list(RunFolder(tmp_path / "run").checkpoints()) == [2]
    train(tmp_path / "run", **job, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", whole)
    assert not [name for name in os.listdir(tmp_path / "run") if "partial" in name]
