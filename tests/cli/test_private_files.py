"""What a command leaves on disk: the cache is its owner's alone, and a file is replaced whole or not at all."""

import os
import tempfile

import pytest

from torchtune_neuron.cli import main


@pytest.mark.parametrize("is_older", [False, True], ids=["a new cache", "an older, open cache"])
def test_only_its_owner_can_read_the_token_cache(model_of, chats, tmp_path, monkeypatch, is_older):
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    scratch.mkdir()
    if is_older:
        (cache / "data").mkdir(parents=True)
        (cache / "data").chmod(0o755)
    monkeypatch.setenv("TORCHTUNE_NEURON_CACHE", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    main(["data", f"model={model_of()}", f"dataset={chats}"])
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file != chats]
    assert files
    for file in files:
        folders = [folder for folder in file.parents if folder.is_relative_to(tmp_path) and folder != tmp_path]
        assert any(not folder.stat().st_mode & 0o077 for folder in folders), file


def test_a_copy_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch, capsys):
    def over_quota(descriptor):
        raise OSError(122, "Disk quota exceeded")

    (target := tmp_path / "mine.py").write_text("my edits")
    monkeypatch.setattr(os, "fsync", over_quota)
    with pytest.raises(SystemExit):
        main(["cp", "--force", "dpo", str(target)])
    assert "Disk quota exceeded" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my edits"]
