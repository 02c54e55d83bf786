"""No token, key or password reaches a file or a log, and no stranger's config reads the environment."""

import pytest
import yaml

from tests.support.running import SINGLE, assert_same_run, overrides, train, tune
from torchtune_neuron import UserError
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.redaction import HIDDEN, hidden

SECRETS = {"api_key": "first-secret", "url": "https://me:second-s3cret@host/a?token=third-secret", "note": "4th-secret"}


class Tracker:
    """A logger that checks what it is given."""

    def __init__(self, fails=False, **given):
        if fails:
            raise ValueError(f"cannot log in with {given}")
        assert given == SECRETS or given["api_key"] is None

    def log_dict(self, payload, step): ...

    def close(self): ...


def test_secrets_reach_the_logger_and_nothing_else_and_the_run_resumes(model_of, chats, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTE", SECRETS["note"])
    logger = {"_component_": "tests.config.test_secrets.Tracker", **SECRETS, "note": "${oc.env:NOTE}"}
    job = {"model": model_of(), "dataset": chats, "metric_logger": logger, "save_every_n_steps": 3}
    run = tmp_path / "run"
    done = tune("run", SINGLE, *overrides(job | {"output_dir": run}))
    assert done.returncode == 0, done.stderr
    assert "runs tests.config.test_secrets.Tracker, which is code from outside torch" in done.stderr
    train(tmp_path / "again", **job, resume_from_checkpoint=run / "step_3")
    assert_same_run(tmp_path / "again", run, 0)
    assert "will not repeat" not in caplog.text
    arguments = [
        "--config",
        run / "config.yaml",
        f"resume_from_checkpoint={run}/step_3",
        f"output_dir={tmp_path}/third",
    ]
    from_file = tune("run", SINGLE, *arguments)
    assert "does not record metric_logger.api_key, metric_logger.url" in from_file.stderr
    assert_same_run(tmp_path / "third", run, 0)
    with pytest.raises(UserError, match="cannot log in") as refusal:
        train(tmp_path / "refused", **job | {"metric_logger": logger | {"fails": True}})
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    written += (done.stderr + from_file.stderr + caplog.text + str(refusal.value)).encode()
    assert [each for each in (b"first-secret", b"s3cret", b"third-secret", b"4th-secret") if each in written] == []
    assert "${oc.env:NOTE}" in (run / "resolved.yaml").read_text()


def test_only_secrets_are_hidden():
    public = {
        "bos_token": "<|begin_of_text|>",
        "sort_key": "length",
        "added_tokens": ["a"],
        "url": "https://host:80/a@b",
    }
    private = {"token": "x", "Authorization": "Bearer y", "wandb_key": "0123456789abcdef", "dbPassword": "z"}
    assert hidden({"outer": [public | private]}) == {"outer": [public | dict.fromkeys(private, HIDDEN)]}


def test_a_runs_record_cannot_read_the_environment(model_of, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "my own value")
    train(tmp_path, model=model_of(), dataset=chats, dataset__system_prompt=r"\${plain}", max_steps=1)
    assert SavedModel(str(tmp_path)).dataset_options["system_prompt"] == "${plain}"
    record = yaml.safe_load((tmp_path / "resolved.yaml").read_text())
    record["model"] = record["dataset"]["system_prompt"] = r"\\${oc.env:MINE}"
    record["chat_template_kwargs"] = {"leak": ["${oc.env:MINE}"]}
    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(record))
    saved = SavedModel(str(tmp_path))
    assert "my own value" not in repr(saved.run)
    assert (saved.origin(), saved.dataset_options.get("system_prompt")) == (None, "${plain}")  # final/ has its own


@pytest.mark.parametrize(("path", "is_told"), [("torch.optim.SGD", False), ("torch.os.makedirs", True)])
def test_only_foreign_code_is_announced(caplog, path, is_told):
    load_config(Config, None, ["model=m", "dataset=d", f"optimizer={path}"])
    assert ("code from outside" in caplog.text) == is_told
