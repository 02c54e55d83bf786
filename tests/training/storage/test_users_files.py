"""No file that we did not write is replaced or deleted, in `output_dir` or in `remote_dir`."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.running import overrides, train
from torchtune_neuron import TuneError, UserError
from torchtune_neuron.checkpoint.folders import remove_leftovers
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.training import Run, Trainer, token_loss
from torchtune_neuron.training.storage.background import HostCopies
from torchtune_neuron.training.storage.mirror import Mirror

RELEASED = Path(__file__).parents[2] / "released/24f3eff"


@pytest.fixture
def job(model_of, chats):
    return {"model": model_of(), "dataset": chats, "save_every_n_steps": 1, "keep_last_n": 1, "max_steps": 1}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return [folder / name for name in names]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    "name",
    ["final", "final/essay.txt", "step_1/model.safetensors", "epoch_0/a", "curves.png", "scores.json", "resolved.yaml"],
)
def test_an_output_dir_in_which_a_users_file_has_one_of_our_names_is_refused(job, tmp_path, name, resumes):
    (file,) = put(tmp_path, name)
    with pytest.raises(UserError, match=f"has a {name.partition('/')[0]} that no run wrote"):
        train(tmp_path, **job, resume_from_checkpoint=resumes)
    assert contents(tmp_path) == {file: b"mine"}


def test_a_users_files_survive_when_their_folder_is_replaced_or_removed(job, tmp_path):
    run, remote = tmp_path / "run", tmp_path / "remote"
    files = put(run, "step_notes.txt")
    train(run, **job, remote_dir=remote)
    files += put(run, "step_1/notes.txt", "step_1/resume/mine.json", "final/model.gguf", "step_0/model.safetensors")
    files += put(remote, "step_1/remote.txt", "final/eval/remote.txt", "step_0/remote.txt", "remote.txt")
    train(run, **job | {"max_steps": 3}, remote_dir=remote, resume_from_checkpoint=True)
    assert [file.read_text() for file in files] == ["mine"] * len(files)
    assert list(RunFolder(run).checkpoints()) == [3]
    assert not list(tmp_path.glob("*/step_[12]/*.safetensors"))


def test_a_kill_while_a_folder_is_replaced_loses_no_users_file(tmp_path):
    put(tmp_path, ".final.removed/model.gguf", ".final.removed/model.safetensors", ".step_notes.partial/a")
    remove_leftovers(tmp_path)
    assert set(contents(tmp_path)) == {tmp_path / "final/model.gguf", tmp_path / ".step_notes.partial/a"}


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("kind", ["an output_dir", "a copied run's output_dir", "documents", "a file"])
def test_a_remote_dir_with_files_but_no_marker_is_refused(job, tmp_path, kind, resumes):
    remote = tmp_path / "remote"
    if kind.endswith("output_dir"):
        shutil.copytree(RELEASED / "outputs" / ("dpo" if "copied" not in kind else "full_finetune_distributed"), remote)
    else:
        put(tmp_path, "remote" if kind == "a file" else "remote/deep/thesis.txt")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="were not copied there for this run"):
        train(tmp_path / "run", **job, remote_dir=remote, resume_from_checkpoint=resumes)
    assert {file: text for file, text in contents(tmp_path).items() if file.name != ".lock"} == before


def test_an_older_releases_remote_copy_without_a_checkpoint_is_accepted(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "remote", tmp_path / "remote", ignore=shutil.ignore_patterns("manifest.json"))
    monkeypatch.chdir(tmp_path)
    Mirror("remote", tmp_path / "run").claim("a run")


def test_a_run_stops_when_another_has_taken_its_remote_dir(tmp_path):
    first, second = (Mirror(str(tmp_path / "remote"), tmp_path / name) for name in "ab")
    first.claim("a")
    second.claim("b")
    with pytest.raises(TuneError, match="Another run has taken over"):
        first.send()


def test_an_interrupted_upload_of_a_log_leaves_the_earlier_copy(tmp_path, monkeypatch):
    def cut_off(store, path, content):
        Path(path).write_bytes(content[:2])
        raise OSError("cut off")

    put(tmp_path, "run/resolved.yaml")
    mirror = Mirror(str(tmp_path / "remote"), tmp_path / "run")
    mirror.claim("a")
    mirror.send()
    monkeypatch.setattr(LocalFileSystem, "pipe_file", cut_off)
    with pytest.raises(TuneError, match="cut off"):
        mirror.send()
    assert (tmp_path / "remote/resolved.yaml").read_text() == "mine"


def test_a_delete_that_silently_fails_is_an_error(job, tmp_path, monkeypatch):
    job |= {"remote_dir": tmp_path / "remote", "max_steps": 2}
    for name in ("rm", "rm_file"):
        monkeypatch.setattr(LocalFileSystem, name, lambda *arguments, **options: None)
    with pytest.raises(UserError, match=r"Cannot delete from remote_dir.*keep_last_n=null"):
        train(tmp_path / "run", **job)
    train(tmp_path / "run", **job | {"keep_last_n": None})
    with pytest.raises(TuneError, match="is still there"):
        Mirror(str(tmp_path / "remote"), tmp_path / "run").prune(2, 1, None)


@dataclass(kw_only=True)
class DeclaringConfig(Config):
    remote_dir: str | None = None
    val_answers: int = 1
    save_in_background: bool = True


def test_a_recipe_that_declares_our_keys_keeps_their_features(job, tmp_path, monkeypatch):
    keep, copied = HostCopies.keep, []
    monkeypatch.setattr(HostCopies, "keep", lambda *arguments: (copied.append(1), keep(*arguments))[1])
    settings = job | {"output_dir": tmp_path / "run", "remote_dir": tmp_path / "remote", "dataset_val": 0.1}
    with Run(load_config(DeclaringConfig, None, overrides(settings))) as run:
        run.place(model := run.build_model())
        run.load_weights(model)
        trainer = Trainer(run, model, token_loss)
        for step in trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
        trainer.finish()
    assert copied
    assert json.loads((tmp_path / "remote/val_answers.jsonl").read_text())["step"] == 1
    assert (tmp_path / "remote/final/manifest.json").is_file()
