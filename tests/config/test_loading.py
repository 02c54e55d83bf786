import re

import pytest
import yaml

from torchtune_neuron import UserError
from torchtune_neuron.config import Config, DistributedConfig, load_config
from torchtune_neuron.config.loading import built_in_schema, config_from_python
from torchtune_neuron.config.trl_keys import TRAINER_ARGUMENTS
from torchtune_neuron.config.typed import field_types, options, unstructure
from torchtune_neuron.config.yaml_files import escaped, to_yaml
from torchtune_neuron.utils.catalog import CONFIGS

NEEDED = ["model=m", "dataset=d"]


def from_text(tmp_path, text, *overrides):
    (tmp_path / "config.yaml").write_bytes(text.encode())
    return load_config(Config, str(tmp_path / "config.yaml"), [*NEEDED, *overrides])


@pytest.mark.parametrize("name", CONFIGS.built_in())
def test_every_shipped_config_is_valid_and_short(name):
    assert load_config(built_in_schema(name, []), name).model.count("/") == 1
    assert len(CONFIGS.find(name).read_text().splitlines()) <= 20


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=2", "Unknown key 'epoch'. Did you mean 'epochs'"),
        ("lr=1e-4", "Did you mean 'optimizer.lr'"),
        ("lora.rnak=2", "Unknown key 'lora.rnak'. Did you mean 'rank'"),
        ("dataset.colums.prompt=q", "Did you mean 'columns'"),
        ("dataset=[{source: a, wieght: 2}]", "'dataset.0.wieght'. Did you mean 'weight'"),
        ("optimizer={_component_: torch.optim.SGD, momentun: 1}", "Did you mean 'momentum'"),
        ("optimizer=torch.optim.SGDD", "Did you mean 'SGD'"),
        ("num_train_epochs=2", "Did you mean 'epochs'"),
        ("per_device_train_batch_size=2", "'global_batch_size', which counts"),
        ("bf16=true", "dtype=mixed"),
        ("lora.r=2", "Did you mean 'rank'"),
        ("parallel.shard=2", "This recipe runs on one device"),
        ("dpo.beta=1", "does not use it"),
        ("optimizer.momentum=0.5", "optimizer.name=adamw does not use optimizer.momentum"),
        ("lr_scheduler.decay_ratio=0.5", "does not use lr_scheduler.decay_ratio. Remove it, or set .* to wsd"),
        ("epochs=1.5", "epochs must be a whole number of at least 1"),
        ("epochs=true", "epochs must be"),
        ("optimizer.lr=-1", "at least 0"),
        ("optimizer.lr=.nan", "at least 0"),
        ("dtype=bf61", "Did you mean 'bf16'"),
        ("lr_scheduler=cosin", "Did you mean 'cosine'"),
        ("resume_from_checkpoint=true", "needs output_dir"),
        ("load_best_model_at_end=true", "needs validation data"),
        ("epochs", "An override is key=value"),
        ("~model", "'model' is not set"),
        ("output_dir=${nope}", "nope.*To write the literal characters"),
        ("output_dir=${oc.env:A_VARIABLE_THAT_IS_NOT_SET}", "A_VARIABLE_THAT_IS_NOT_SET.*Set it"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_config(Config, None, [*NEEDED, override])


def test_values_have_their_types_in_files_and_overrides(tmp_path):
    text = "\ufeffoptimizer:\r\n  lr: 2e-5\r\noutput_dir: runs/${seed}\r\nlora: true\r\n"
    config = from_text(
        tmp_path,
        text,
        "optimizer.eps=1e-6",
        "seed=3",
        "dataset.system_prompt=Answer: a=007",
        "lr_scheduler.warmup_steps=2",
    )
    assert (config.optimizer.lr, config.optimizer.eps, config.output_dir, config.lora.rank) == (
        2e-5,
        1e-6,
        "runs/3",
        16,
    )
    assert (config.dataset.source, config.dataset.system_prompt, config.lr_scheduler.name) == (
        "d",
        "Answer: a=007",
        "cosine",
    )


@pytest.mark.parametrize("text", ["007", "no", "1e3", "a: b #c", "${oc.env:HOME}", "\\${x}", "null ", "line\nline é"])
def test_a_users_text_survives_being_saved(tmp_path, text):
    config = load_config(DistributedConfig, None, NEEDED)
    config.dataset.system_prompt = text
    (tmp_path / "saved.yaml").write_text(to_yaml(escaped(unstructure(config))))
    assert load_config(DistributedConfig, str(tmp_path / "saved.yaml")) == config


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a\n", "must contain `key: value`"),
        ("a: [", "not a valid config"),
        ("epochs: 1\nepochs: 2", "duplicate key"),
        ("a: " + "[" * 5000 + "]" * 5000, "not a valid config"),
        (BOMB, "more than 20,000 values"),
        ("#" * 2**21, "larger than 1 MiB"),
        ("a: !!python/object/apply:os.getcwd []", "not a valid config"),
        ("format_version: 2", "from a later release"),
    ],
    ids=range(8),
)
def test_a_file_that_is_not_a_config_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("inner", "bare"),
    [
        ("dataset.system_prompt=Be brief", "dataset=b.jsonl"),
        ("dataset.columns.prompt=q", "dataset=b.jsonl"),
        ("lora.rank=4", "lora=true"),
        ("optimizer.lr=0.5", "optimizer=muon"),
        ("metric_logger.project=mine", "metric_logger=wandb"),
    ],
)
def test_a_bare_value_keeps_the_keys_that_the_same_command_set(inner, bare):
    expected = load_config(Config, None, [*NEEDED, bare, inner])
    assert load_config(Config, None, [*NEEDED, inner, bare]) == expected != load_config(Config, None, [*NEEDED, bare])
    pairs = [each.split("=") for each in (inner, bare, *NEEDED)]
    settings = {}
    for key, text in pairs:
        settings.setdefault(key, yaml.safe_load(text))
    assert config_from_python(Config, None, settings) == expected


def test_a_later_override_still_replaces_or_removes_a_section():
    config = load_config(Config, None, [*NEEDED, "dataset.source=a", "dataset=b", "lora.rank=4", "lora=false"])
    assert (config.dataset.source, config.lora) == ("b", None)
    assert load_config(Config, None, [*NEEDED, "lora.rank=4", "~lora", "lora=true"]).lora.rank == 16


def test_the_advice_for_trl_arguments_names_only_keys_that_exist():
    for advice in TRAINER_ARGUMENTS.values():
        for key in re.findall(r"(?<= ')[\w.]+(?=')|[\w.]+(?==)", advice):
            section, _, inner = key.partition(".")
            kinds = options(field_types(Config)[section])
            assert not inner or any(inner in field_types(kind) for kind in kinds), key
