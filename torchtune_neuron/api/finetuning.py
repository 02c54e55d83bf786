"""`finetune`: what `tune run` does, from Python."""

import contextlib
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchtune_neuron.api.live_curves import live_curves
from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.loading import config_from_python, python_values, read_config
from torchtune_neuron.config.named_code import names_of, require_importable
from torchtune_neuron.config.schema import DistributedConfig, as_list
from torchtune_neuron.config.yaml_files import to_yaml
from torchtune_neuron.data.in_memory import with_rows_in_files
from torchtune_neuron.launcher.start import implies_lora, processes_to_start, recipe_for
from torchtune_neuron.parallel.processes import guest_process_group, is_worker
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of
from torchtune_neuron.training.storage import output
from torchtune_neuron.utils.allocator import return_freed_memory
from torchtune_neuron.utils.child import TUNE, Child
from torchtune_neuron.utils.console import in_notebook, quiet, showing_log
from torchtune_neuron.utils.errors import Stopped, TuneError, UserError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    output_dir: Path
    final: Path | None  # None under `lora.merge=false`
    adapter: Path | None  # None without LoRA
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl

    def __fspath__(self) -> str:
        """A result stands for its model's folder, wherever a model is named."""
        return str(self.final or self.adapter or self.output_dir)


def finetune(
    model: Any = None,
    dataset: Any = None,
    *,
    recipe: PathLike | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Result:
    """Runs a recipe, and returns the paths and metrics of the run. `settings` are config keys, with dicts for sections.

    `config` is a YAML file or a built-in config's name, which `settings` override. By default the config's sections
    choose the recipe: `dpo` runs the dpo recipe, and so on. `dataset` and `dataset_val` may also be a list of dicts, a
    `datasets.Dataset` or a DataFrame. Invalid input raises `UserError`.
    """
    for key, value in (("recipe", recipe), ("config", config)):
        if not isinstance(value, str | os.PathLike | None):
            raise UserError(f"{key} must be a name or a file, not {type(value).__name__}.")
    settings = {key: value for key, value in (("model", model), ("dataset", dataset)) if value is not None} | settings
    file = None if config is None else os.fspath(config)
    settings |= {key: with_rows_in_files(settings[key], key) for key in ("dataset", "dataset_val") if key in settings}
    named = names_of_code(settings["grpo"]) if isinstance(settings.get("grpo"), dict) else {}
    if named:
        settings["grpo"] = settings["grpo"] | named
    with quiet():
        keys = read_config(DistributedConfig, file, [], values=python_values(settings))[0]
    name = recipe_for(keys) if recipe is None else os.fspath(recipe)
    if implies_lora(name) and not keys.get("lora"):
        settings["lora"] = True
    with showing_log():
        main = load_recipe(find_recipe(name))
        requested = config_from_python(schema_of(main), file, settings)
        profiled = with_profiles(requested)
        backend = backend_for(profiled.device)
        needs_child = profiled.ray or (not is_worker() and processes_to_start(name, profiled, backend) > 1)
        if needs_child:
            for key, names in named.items():
                require_importable(list(names.values()) if isinstance(names, dict) else as_list(names), f"grpo.{key}")
        with _output_dir(requested) as folder, _curves(RunFolder(folder)):
            if needs_child:
                _run_in_child(name, requested)
            else:
                with guest_process_group(backend), torch.random.fork_rng(devices=[]), _interruptible():
                    main(requested)
                gc.collect()
                return_freed_memory()
    run = RunFolder(folder)
    final, adapter = (path if path.is_dir() else None for path in (run.final, run.adapter))
    return Result(folder, final, adapter, list(run.metrics.lines()))


def names_of_code(grpo: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that may hold functions or classes, with names in place of those."""
    named: dict[str, Any] = {}
    for key in grpo.keys() & {"rewards", "tools"}:
        named[key] = names_of(list(grpo[key]) if isinstance(grpo[key], tuple) else as_list(grpo[key]), f"grpo.{key}")
    if isinstance(given := grpo.get("environment"), dict):
        named["environment"] = dict(zip(given, names_of(list(given.values()), "grpo.environment"), strict=True))
    elif given is not None:
        (named["environment"],) = names_of([given], "grpo.environment")
    return named


@contextlib.contextmanager
def _output_dir(config: Config) -> Iterator[Path]:
    """Yields the run's folder. Without `output_dir` it creates one, and removes it again if it stays empty."""
    if config.output_dir:
        yield output.choose_output_dir(config)
        return
    if is_worker():
        raise UserError("Under torchrun, finetune needs output_dir, so that all ranks write to one folder.")
    folder = output.make_new_output_dir(config)
    config.output_dir, config.asked["output_dir"] = str(folder), python_values(str(folder))
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _curves(run: RunFolder) -> contextlib.AbstractContextManager[None]:
    return live_curves(run) if in_notebook() else contextlib.nullcontext()


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """After Ctrl-C has saved the run, raises KeyboardInterrupt in the caller as usual."""
    try:
        yield
    except Stopped as stop:
        if stop.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt(str(stop)) from None
        raise


def _run_in_child(recipe: str, config: Config) -> None:
    """Runs `tune run` in a child process, for several devices or Ray, whose launchers take over signals and exit."""
    with tempfile.TemporaryDirectory() as scratch:  # readable only by this user
        (file := Path(scratch, "job.yaml")).write_text(to_yaml(config.asked), encoding="utf-8")
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with Child(TUNE, ["run", recipe, "--config", str(file)], on_stderr=_relay, variables=variables) as child:
            status, failures = child.wait(), child.failures()
    if status:
        kind = UserError if status == UserError.exit_status else TuneError
        raise kind(failures[-1] if failures else f"The run ended with status {status}. Its log is above.")


def _relay(text: str) -> None:
    """Prints a child's output. A notebook shows `sys.stderr`, but not what a child process writes directly."""
    print(text, end="", file=sys.stderr, flush=True)
