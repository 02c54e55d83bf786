"""No token, key or password reaches a file or a log, and an untrusted run's records cannot read the environment."""

import json

import pytest
import yaml

from tests.support.running import SINGLE, assert_same_run, overrides, train, tune
from torchtune_neuron import UserError
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.training.storage.output import write_configs
from torchtune_neuron.training.storage.resuming import recorded
from torchtune_neuron.utils import redaction
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.redaction import HIDDEN, hidden, secret_in

TRACKER = "tests.config.test_secrets.Tracker"
SECRETS = {"api_key": "first-secret", "url": "https://me:second-s3cret@host/a?token=third-secret", "note": "4th-secret"}


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})
    monkeypatch.setattr(redaction, "_references", {})


class Tracker:
    """A logger that checks what it is given."""

    def __init__(self, fails=False, **given):
        if fails:
            raise ValueError(f"cannot log in with {given}")
        assert given == SECRETS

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
    with pytest.raises(UserError, match=r"in place of a secret in metric_logger\.api_key, metric_logger\.url"):
        load_config(Config, str(run / "config.yaml"))
    from_file = tune("run", SINGLE, *arguments, *(f"metric_logger.{key}={SECRETS[key]}" for key in ("api_key", "url")))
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
    assert SavedModel(str(tmp_path)).chat_format.system_prompt == "${plain}"
    record = yaml.safe_load((tmp_path / "resolved.yaml").read_text())
    record["model"] = record["dataset"]["system_prompt"] = r"\\${oc.env:MINE}"
    record["chat_template_kwargs"] = {"leak": ["${oc.env:MINE}"]}
    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(record))
    saved = SavedModel(str(tmp_path))
    assert "my own value" not in repr(saved.run)
    assert (saved.origin(), saved.chat_format.system_prompt) == (None, "${plain}")  # final/ has its own


def loaded(tmp_path, *overrides, **values):
    (tmp_path / "given.yaml").write_text(yaml.safe_dump({"model": "m", "dataset": "d", **values}))
    return load_config(Config, str(tmp_path / "given.yaml"), overrides)


def saved_texts(folder, config):
    write_configs(folder, config)
    return [(folder / name).read_text() for name in ("config.yaml", "resolved.yaml")] + [json.dumps(recorded(config))]


@pytest.mark.parametrize("value", ["hunter2", "zq", "a\\b'c"])
@pytest.mark.parametrize(
    "text",
    [
        "host=db user=me pass ${oc.env:LOGIN} port=1",
        "x${oc.env:LOGIN}y",
        "${oc.env:LOGIN}",
        "sql://me:${oc.env:LOGIN}@db/a",
        "with ${oc.env:LOGIN,none} and \\${plain} for ${model}",
        "again ${metric_logger.first}",
    ],
)
def test_a_short_value_from_the_environment_is_saved_as_its_reference(tmp_path, monkeypatch, value, text):
    monkeypatch.setenv("LOGIN", value)
    config = loaded(tmp_path, metric_logger={"_component_": TRACKER, "first": "${oc.env:LOGIN}", "dsn": text})
    assert value in config.metric_logger.arguments["dsn"]
    assert [each for each in saved_texts(tmp_path, config) if value in each or json.dumps(value)[1:-1] in each] == []
    for name in ("config.yaml", "resolved.yaml"):
        assert load_config(Config, str(tmp_path / name)).metric_logger == config.metric_logger
    monkeypatch.delenv("LOGIN")
    with pytest.raises(UserError, match=r"metric_logger\.\w+: .*LOGIN.*Set it"):
        load_config(Config, str(tmp_path / "resolved.yaml"))


def test_a_short_password_is_kept_out_of_a_translated_config_and_of_messages(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DB_PW", "hunter2")
    config = loaded(
        tmp_path,
        model={"_component_": "torchtune.models.llama3_2.llama3_2_1b"},
        checkpointer={"checkpoint_dir": "/m"},
        dataset={"_component_": "torchtune.datasets.alpaca_dataset"},
        login="me/${oc.env:DB_PW}",
        metric_logger={"_component_": TRACKER, "name": "db ${login}"},
    )
    log.warning("db me/hunter2 refuses 'hunter2'")
    assert "hunter2" not in "".join([*saved_texts(tmp_path, config), caplog.text, str(UserError("bad: hunter2"))])


def test_a_password_that_is_an_ordinary_word_changes_no_other_key(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "assistant")
    monkeypatch.setenv("BASE", "org/model")
    logger = {"_component_": TRACKER, "dsn": "me ${oc.env:DB_PASSWORD}", "title": "on ${model}"}
    config = loaded(tmp_path, "dataset.system_prompt=Be an assistant.", model="${oc.env:BASE}", metric_logger=logger)
    saved = recorded(config)
    assert (saved["model"], saved["dataset"]["train_on"]) == ("org/model", "assistant")
    assert saved["dataset"]["system_prompt"] == "Be an assistant."
    assert secret_in("Be an assistant.") is None


@pytest.mark.parametrize(
    "prose",
    [
        "Link to https://shop.example/list?sort_key=date&page_token=next.",
        "Call /search?key=value, or /v1?api_key=YOUR_KEY&token={token}",
        "A URL looks like postgres://user:password@host/db",
        "Use the sk-learn-style-interface-everywhere",
        "Put notes between <hidden> and </hidden>.",
    ],
)
def test_prose_that_only_looks_like_a_secret_stays(tmp_path, monkeypatch, prose):
    config = loaded(tmp_path, dataset={"source": "d", "system_prompt": prose, "format": {"prompt": prose}})
    write_configs(tmp_path, config)
    for name in ("config.yaml", "resolved.yaml"):
        assert load_config(Config, str(tmp_path / name)).dataset == config.dataset
    monkeypatch.setenv("SYSTEM_PROMPT", prose)
    assert secret_in(loaded(tmp_path, "dataset.system_prompt=${oc.env:SYSTEM_PROMPT}").dataset.system_prompt) is None


@pytest.mark.parametrize(
    ("prompt", "secret", "why"),
    [
        ("Log in with {}.", "hf_" + "a1" * 15, "an access token"),
        ("Use sql://me:{}@db", "tr0ub4dor", "a password in a URL"),
        ("Get https://a.example/?key={}", "9f8e7d6c5b4a3f2e1d", "in a URL"),
        ("The code is ${{oc.env:DOOR_PASSWORD}}.", "ab1", "the environment variable DOOR_PASSWORD"),
        ("The shell put {} here.", "k3y-from-the-shell", "the environment variable SHOP_API_KEY"),
    ],
)
def test_a_real_secret_in_a_prompt_is_reported_without_quoting_it(tmp_path, monkeypatch, prompt, secret, why):
    monkeypatch.setenv("DOOR_PASSWORD", "ab1")
    monkeypatch.setenv("SHOP_API_KEY", "k3y-from-the-shell")
    reason = secret_in(loaded(tmp_path, f"dataset.system_prompt={prompt.format(secret)}").dataset.system_prompt)
    assert secret not in reason
    assert why in reason


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"metric_logger": [{"_component_": TRACKER, "api_key": HIDDEN}]}, "metric_logger.0.api_key"),
        ({"dataset": {"source": "d", "load_options": {"token": HIDDEN}}}, "dataset.load_options.token"),
        ({"remote_dir": f"s3://me:{HIDDEN}@host/a"}, "remote_dir"),
        ({"dataset": {"source": "d", "system_prompt": f"See /a?sort_key={HIDDEN}"}}, "dataset.system_prompt"),
        ({"format_version": 1, "dataset": {"source": "d", "system_prompt": f"Use {HIDDEN}."}}, "dataset.system_prompt"),
    ],
)
def test_a_saved_config_is_refused_until_its_secrets_are_given_again(tmp_path, values, key):
    with pytest.raises(UserError, match=f"in place of a secret in {key},"):
        loaded(tmp_path, **values)
    loaded(tmp_path, f"{key}=given-again", **values)


def test_a_users_own_prompt_may_contain_the_word_hidden(tmp_path):
    prompt = f"Write {HIDDEN} for each name."
    assert loaded(tmp_path, dataset={"source": "d", "system_prompt": prompt}).dataset.system_prompt == prompt


def test_a_line_that_is_not_yaml_is_not_quoted(tmp_path):
    (tmp_path / "broken.yaml").write_text("model: m\npassword: hunter2: x\n")
    with pytest.raises(UserError, match="line 2") as refusal:
        load_config(Config, str(tmp_path / "broken.yaml"))
    assert "hunter2" not in str(refusal.value)
