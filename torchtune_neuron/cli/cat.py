"""Print a config."""

import argparse

from torchtune_neuron.utils.catalog import CONFIGS
from torchtune_neuron.utils.errors import printable
from torchtune_neuron.utils.files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file, or a name from `tune ls`")
    parser.add_argument("--sort", action="store_true", help="sort the keys")


def run(arguments: argparse.Namespace) -> None:
    print(printable(config_text(arguments.config, sort=arguments.sort), keep_layout=True), end="")


def config_text(name: str, *, sort: bool = False) -> str:
    from omegaconf import OmegaConf

    from torchtune_neuron.config import DistributedConfig
    from torchtune_neuron.config.loading import read_config
    from torchtune_neuron.config.torchtune import config_alias
    from torchtune_neuron.config.yaml_files import read_yaml

    if config_alias(name):
        return OmegaConf.to_yaml(read_config(DistributedConfig, name, [])[0], sort_keys=sort)
    path = CONFIGS.find(name)
    return OmegaConf.to_yaml(read_yaml(path), sort_keys=True) if sort else read_text(path)
