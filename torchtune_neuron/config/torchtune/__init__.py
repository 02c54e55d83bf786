"""Translates torchtune's recipe names, config names and YAML files on loading. docs/torchtune.md has the rules."""

from torchtune_neuron.config.torchtune.names import RECIPE_ALIASES, config_alias, refuse_missing_recipe
from torchtune_neuron.config.torchtune.translation import is_torchtune_config, translate

__all__ = ["RECIPE_ALIASES", "config_alias", "is_torchtune_config", "refuse_missing_recipe", "translate"]
