"""Saves in the background, and `remote_dir` against a real S3 server."""

import errno
import json
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import fsspec
import pytest

from tests.support.programs import free_port, needs, serving
from tests.support.running import assert_same_run, train
from torchtune_neuron import TuneError, UserError
from torchtune_neuron.checkpoint import writing
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.training import Step
from torchtune_neuron.training.storage.background import Background, HostCopies
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.remote_store import RemoteStore
from torchtune_neuron.training.storage.state import TrainerState

KEY, SECRET = "an-access-key-for-tests", "a-secret-key-for-tests"


@pytest.fixture(scope="module")
def job(model_of, chats):
    return {"model": model_of(), "dataset": chats, "epochs": 2, "save_every_n_steps": 3}


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("whole"), **job, save_in_background=False)
    return folder


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(*arguments), original(*arguments))[1])


def test_training_continues_during_a_save_without_changing_it(job, whole, tmp_path, monkeypatch):
    two_steps_later, waits = threading.Event(), []
    before(monkeypatch, Step, "update", lambda step: step.number == 6 and two_steps_later.set())
    before(monkeypatch, writing, "_write_at", lambda *arguments: waits.append(two_steps_later.wait(20)))
    train(tmp_path, **job)
    assert all(waits)
    for file in (whole / "step_3").rglob("*.safetensors"):
        assert (tmp_path / file.relative_to(whole)).read_bytes() == file.read_bytes()


def test_host_buffers_are_allocated_before_the_save(job, tmp_path, monkeypatch):
    first_asked_by = {}
    before(
        monkeypatch, HostCopies, "_buffer", lambda _, name, like: first_asked_by.setdefault(name, threading.get_ident())
    )
    train(tmp_path, **job)
    assert any("exp_avg" in name for name in first_asked_by)
    assert threading.get_ident() not in first_asked_by.values()


def test_without_memory_for_a_copy_training_waits_for_the_save(job, tmp_path, monkeypatch):
    threads = set()
    monkeypatch.setattr(HostCopies, "has_room", lambda self, size: False)
    before(monkeypatch, writing, "_write_at", lambda *arguments: threads.add(threading.current_thread()))
    train(tmp_path, **job)
    assert threads == {threading.current_thread()}


def test_a_failed_write_stops_the_run_with_its_cause(job, whole, tmp_path, monkeypatch):
    def fail(*arguments):
        if (tmp_path / "step_3").is_dir():
            raise OSError(errno.EIO, "Input/output error")

    before(monkeypatch, writing, "_write_at", fail)
    with pytest.raises(TuneError, match="step_6: Input/output error"):
        train(tmp_path, **job)
    monkeypatch.undo()
    assert list(RunFolder(tmp_path).checkpoints()) == [3]
    train(tmp_path, **job, resume_from_checkpoint=True)
    assert_same_run(tmp_path, whole, 0)


def test_any_fsspec_store_works_and_a_damaged_checkpoint_is_skipped(job, whole, tmp_path):
    remote = tmp_path / "remote"
    train(tmp_path / "first", **job, remote_dir=f"file://{remote}")
    with pytest.raises(UserError, match="contains another run"):
        train(tmp_path / "second", **job, remote_dir=remote)
    (remote / "step_6/resume/exp_avg.safetensors").write_text("cut short")
    shutil.rmtree(remote / "final")
    train(tmp_path / "second", **job, remote_dir=remote, resume_from_checkpoint=True, keep_last_n=1)
    assert_same_run(tmp_path / "second", whole, 0)
    assert sorted(each.parent.name for each in remote.glob("*/manifest.json")) == ["final", "step_6"]

    shutil.rmtree(remote / "step_6")
    with pytest.raises(UserError, match="contains a finished run"):
        train(tmp_path / "third", **job, remote_dir=remote, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "third", whole, 0)


def remote_steps(remote):
    return sorted(int(each.parent.name[5:]) for each in remote.glob("step_*/manifest.json"))


@pytest.mark.parametrize(("keep", "kept"), [(None, [1, 2, 3, 4]), (3, [2, 3, 4])])
def test_a_fresh_machine_keeps_the_checkpoints_that_it_never_had(job, tmp_path, keep, kept):
    job = job | {"remote_dir": tmp_path / "remote", "save_every_n_steps": 1, "keep_last_n": keep}
    train(tmp_path / "first", **job, max_steps=3)
    train(tmp_path / "fresh", **job, max_steps=4, resume_from_checkpoint=True)
    assert remote_steps(tmp_path / "remote") == kept


def test_the_best_checkpoint_is_fetched_even_if_the_newest_is_local(job, tmp_path):
    job = job | {"remote_dir": tmp_path / "remote", "save_every_n_steps": 1, "keep_last_n": None, "max_steps": 3}
    train(tmp_path / "run", **job)
    state = TrainerState.read(tmp_path / "run/step_3")
    replace(state, best_step=1).write(tmp_path / "run/step_3")
    shutil.rmtree(tmp_path / "run/step_1")
    Mirror(str(tmp_path / "remote"), tmp_path / "run").restore()
    assert (tmp_path / "run/step_1").is_dir()


@pytest.mark.parametrize("saves", [3, None])
def test_a_resume_does_not_overwrite_another_runs_copy(job, tmp_path, saves):
    train(tmp_path / "theirs", **job | {"save_every_n_steps": saves}, remote_dir=tmp_path / "remote", max_steps=3)
    train(tmp_path / "ours", **job, max_steps=3)
    for asked in (True, tmp_path / "ours/step_3"):
        with pytest.raises(UserError, match="contains a different run from"):
            train(tmp_path / "ours", **job, remote_dir=tmp_path / "remote", resume_from_checkpoint=asked)


def test_an_error_among_several_processes_waits_for_the_write_but_not_the_upload():
    background, released, done = Background(), threading.Event(), []
    with pytest.raises(ValueError, match="the cause"), background.finishing(holds_up_others=True):
        background.start(
            write=lambda: (time.sleep(0.1), done.append("write")), then=lambda: done.append(released.wait(9))
        )
        raise ValueError("the cause")
    assert done == ["write"]
    released.set()


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "remote/step_1").mkdir(parents=True)
    (tmp_path / "remote/evil").write_text("1")
    (tmp_path / "remote/step_1/manifest.json").write_text(json.dumps({"files": {"../evil": 1}}))
    Mirror(str(tmp_path / "remote"), tmp_path / "run").restore()
    assert not (tmp_path / "run").exists()


@contextmanager
def s3_server(folder, ports):
    folder.mkdir(exist_ok=True)
    owner = {
        "name": "me",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [owner]}))
    command = [
        "weed",
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-s3",
        f"-s3.config={folder}/s3.json",
    ]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=30", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]

    def is_ready():
        store = fsspec.filesystem("s3", skip_instance_cache=True)
        store.retries = 1
        try:
            store.makedirs("bucket", exist_ok=True)
            store.pipe_file("bucket/probe", b"1")
        except Exception as error:
            raise OSError from error

    with serving(command, is_ready, folder / "log") as server:
        yield server


@needs("weed")
def test_a_fresh_machine_resumes_from_s3_after_the_server_stopped_midway(job, whole, tmp_path, monkeypatch, caplog):
    import s3fs

    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    variables = {
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
        "ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }
    for name, value in (variables | {"MAX_ATTEMPTS": "1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    # A new server can hold a write for longer than s3fs's 15 s while it makes its volumes, and nothing retries here.
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 120)
    job = job | {"remote_dir": "s3://bucket/run", "resume_from_checkpoint": True}
    with s3_server(tmp_path / "s3", ports) as server, monkeypatch.context() as patch:
        sent = []

        def stop_midway(store, path):
            sent.append(path)
            if sum("step_6" in each for each in sent) == 4:
                server.kill()
                server.wait()

        before(patch, RemoteStore, "_make_parents", stop_midway)
        with pytest.raises(TuneError, match="Cannot write to remote_dir s3://bucket/run") as failure:
            train(tmp_path / "first", **job)
        assert server.returncode is not None, failure.value
    with s3_server(tmp_path / "s3", ports):
        store = fsspec.filesystem("s3", skip_instance_cache=True)
        assert len(store.find("bucket/run/step_6")) == 3
        train(tmp_path / "fresh", **job)
        assert f"Resuming from {tmp_path / 'fresh/step_3'}" in caplog.text
        assert_same_run(tmp_path / "fresh", whole, 0)
        assert store.cat("bucket/run/final/model.safetensors") == (whole / "final/model.safetensors").read_bytes()
        written = [*store.cat("bucket/run", recursive=True, on_error="omit").values(), caplog.text.encode()]
    written += [
        file.read_bytes() for run in ("first", "fresh") for file in (tmp_path / run).rglob("*") if file.is_file()
    ]
    assert not any(secret.encode() in content for secret in (KEY, SECRET) for content in written)
