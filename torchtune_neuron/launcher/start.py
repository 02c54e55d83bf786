"""`tune run`: parses the command line and starts the recipe."""

from typing import Any

from torchtune_neuron.backends import Backend, backend_for
from torchtune_neuron.config import Config, DistributedConfig, load_config, torchtune
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.loading import SCHEMAS, read_config
from torchtune_neuron.launcher import torchrun
from torchtune_neuron.parallel.processes import is_worker
from torchtune_neuron.training.recipe import config_and_overrides, find_recipe, load_recipe, schema_of
from torchtune_neuron.utils.console import quiet
from torchtune_neuron.utils.errors import UserError


def start(arguments: list[str]) -> None:
    """Runs the recipe in this process, under torchrun or on Ray. Under torchrun, each worker calls this again."""
    flags, name, rest = split_command(arguments)
    path = find_recipe(name)
    main = load_recipe(path)
    schema, (file, overrides) = schema_of(main), config_and_overrides(rest)
    if implies_lora(name) and not read_config(schema, file, overrides)[0].get("lora"):
        overrides = [*overrides, "lora=true"]
    with quiet():
        config = with_profiles(load_config(schema, file, overrides))
    if flags and (config.ray or not _is_distributed(name, config)):
        instead = "Remove the ray section, or the flags." if config.ray else "Use the sft recipe."
        raise UserError(f"{name} cannot take torchrun's flags ({' '.join(flags)}). {instead}")
    backend = backend_for(config.device)
    if config.ray:
        from torchtune_neuron.launcher.ray_cluster import run_on_ray

        return run_on_ray(path, file, overrides, config, backend)
    backend.require()
    if _is_distributed(name, config) and (flags or not is_worker()):
        processes = processes_to_start(name, config, backend)
        flags = torchrun.flags_from_environment(flags, processes)
        if flags or processes > 1:
            return torchrun.run(flags, [name, *rest], processes, backend)
    main(load_config(schema, file, overrides))


def split_command(arguments: list[str]) -> tuple[list[str], str, list[str]]:
    """Returns torchrun's flags, the recipe and its arguments. If no recipe is named, the config chooses one."""
    flags, name, rest = torchrun.split_arguments(arguments)
    return flags, name or recipe_for(read_config(DistributedConfig, *config_and_overrides(rest))[0]), rest


def recipe_for(keys: dict[str, Any]) -> str:
    """Returns the built-in recipe for a config: the one that a section is named after, or else `sft`."""
    names = [name for name in SCHEMAS if name in keys]
    if len(names) > 1:
        raise UserError(f"The config has sections for the recipes {' and '.join(names)}. A run takes one of them.")
    return names[0] if names else "sft"


def implies_lora(recipe: str) -> bool:
    """Returns whether this is one of torchtune's LoRA recipes, which map to our recipes plus a `lora` section."""
    return recipe.startswith("lora_") and recipe in torchtune.RECIPE_ALIASES


def processes_to_start(recipe: str, config: Config, backend: Backend) -> int:
    """Returns how many processes to start on this node, unless torchrun's flags say otherwise."""
    if not _is_distributed(recipe, config) or backend.planned_strategy(config.hardware, 1) == "spmd":
        return 1
    requested, present = config.asked.get("hardware"), backend.default_processes()
    if config.hardware.devices and not (isinstance(requested, dict) and "devices" in requested) and backend.is_static:
        return min(config.hardware.devices, present or config.hardware.devices)  # a profile counts a whole instance
    return config.hardware.devices or present


def _is_distributed(recipe: str, config: Config) -> bool:
    return isinstance(config, DistributedConfig) and not recipe.endswith("single_device")
