"""Runs a recipe once for each point of a grid of settings. Run again, it does only what is left."""

import hashlib
import json
import math
import os
import re
import signal
import subprocess
import sys
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.config.loading import read_config
from torchtune_neuron.console import log, quiet
from torchtune_neuron.errors import Stopped, UserError
from torchtune_neuron.files import read_json_if_present, require_format, write_json
from torchtune_neuron.launcher import torchrun
from torchtune_neuron.planning.job import prepare
from torchtune_neuron.redaction import hide
from torchtune_neuron.training import output
from torchtune_neuron.training.recipe import config_and_overrides, find_recipe, load_recipe, schema_of

MAX_RUNS = 256
_RECORD, _FORMAT = "sweep.json", 1
_HELD_OUT = 0.1
_PROSE = re.compile(r"system_prompt|\.format\b|\.columns\b|\.sheet|chat_template_kwargs|run_name|output_dir")


class Point(NamedTuple):
    folder: Path
    own: list[str]  # the overrides that tell it from the others
    is_finished: bool = False


class Sweep:
    def __init__(self, arguments: list[str]) -> None:
        """Checks every point's config and data, which fills the cache that the runs read."""
        self._flags, self._recipe, rest = torchrun.split_arguments(arguments)
        self._file, overrides = config_and_overrides(rest)
        self._schema = schema_of(load_recipe(find_recipe(self._recipe)))
        axes = {word.partition("=")[0]: values for word in overrides if len(values := _alternatives(word)) > 1}
        if not 1 < (size := math.prod(map(len, axes.values()))) <= MAX_RUNS:
            raise UserError(f"A sweep has 2 to {MAX_RUNS} runs, not {size:,}. Give values as optimizer.lr=1e-4,3e-4.")
        self._overrides, self._axes = overrides, axes
        grid = [[f"{key}={value}" for key, value in zip(axes, each, strict=True)] for each in product(*axes.values())]
        with quiet():
            asked = read_config(self._schema, self._file, self._overrides_of(grid[0]))[0]
        if not asked.get("dataset_val"):
            log.info(f"Runs are judged by validation, so dataset_val={_HELD_OUT} is held out.")
            self._overrides = [*overrides, f"dataset_val={_HELD_OUT}"]
        fixed = [
            self._recipe,
            self._file,
            sorted(word for word in overrides if word.partition("=")[0] not in axes),
            *sorted(axes),
        ]
        with quiet():
            first = load_config(self._schema, self._file, self._overrides_of(grid[0]))
        named, self._remote = first.output_dir, first.remote_dir
        self.folder = Path(named or f"runs/sweep-{_digest(fixed)[:8]}").expanduser().resolve()
        self.points = [Point(self.folder / _folder_name(sorted(own)), own) for own in grid]

    def run(self) -> list[Point]:
        """Returns the points that finished. One that fails is told of, and the others go on."""
        lock = output.lock(self.folder)
        try:
            points = self._checked()
            for number, point in enumerate(points):
                log.info(f"\nRun {number + 1} of {len(points)}: {' '.join(point.own)}" + " (done)" * point.is_finished)
                if not point.is_finished:
                    points[number] = point._replace(is_finished=self._train(point))
        finally:
            lock.release()
        return [point for point in points if point.is_finished]

    def _checked(self) -> list[Point]:
        if output.holds_a_run(self.folder):
            raise UserError(f"{self.folder} holds a run. Give the sweep an output_dir of its own.")
        record: dict[str, Any] = {"format_version": _FORMAT, "runs": {}} | read_json_if_present(self.folder / _RECORD)
        require_format(record, _FORMAT, self.folder / _RECORD)
        points, validations = [], set()
        for point in self.points:
            with quiet():
                config = load_config(self._schema, self._file, self._overrides_of(point.own))
                data = prepare(config).data
            assert data.validation is not None
            validations.add(data.validation.fingerprint)
            digest = _digest([self._recipe, config.asked | {"output_dir": None}, data.train.fingerprint])
            if record["runs"].get(point.folder.name, digest) != digest and output.holds_a_run(point.folder):
                raise UserError(f"{point.folder} was run with other settings or data. Choose a new output_dir.")
            record["runs"][point.folder.name] = digest
            last = "adapter" if config.lora and not config.lora.merge else "final"
            points.append(point._replace(is_finished=(point.folder / last).is_dir()))
        if len(validations) > 1:
            log.warning("The runs' validation tokens differ, so their losses compare only roughly. Use `tune eval`.")
        shared = {each.name for each in fields(DistributedConfig)}
        own = [key for key in self._axes if key.partition(".")[0] not in shared]
        if own and not config.training_method().generation:
            log.warning(f"{own[0]} may change what the loss measures, so the lowest need not be best. Use `tune eval`.")
        write_json(self.folder / _RECORD, record)
        return points

    def _overrides_of(self, own: list[str]) -> list[str]:
        chosen = dict(zip(self._axes, own, strict=True))
        return [chosen.get(word.partition("=")[0], word) for word in self._overrides]

    def _train(self, point: Point) -> bool:
        """Trains in a process of its own, so that each run starts with all of the device's memory."""
        command = [sys.executable, "-m", "torchtune_neuron", "run", *self._flags, self._recipe]
        command += ["--config", self._file] if self._file else []
        command += [*self._overrides_of(point.own), f"output_dir={point.folder}", "resume_from_checkpoint=true"]
        command += [f"remote_dir={self._remote.rstrip('/')}/{point.folder.name}"] if self._remote else []
        received: list[int] = []
        with subprocess.Popen(command) as process:

            def pass_on(number: int, frame: object) -> None:
                received.append(number)
                process.terminate()  # which saves the last whole step

            previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
            status = process.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if received:
            raise Stopped("The sweep was stopped. The same command carries it on.", received[0])
        if status:
            log.warning(f"The run with {' '.join(point.own)} ended with status {status}.")
        return not status


def _alternatives(override: str) -> list[str]:
    """An override's values: those between commas that lie outside brackets and quotes. Prose is never split."""
    key, _, text = override.partition("=")
    if _PROSE.search(key) or os.path.exists(text):
        return [text]
    values, depth = [""], 0
    for piece in re.findall(r""" "[^"]*" | '[^']*' | . """, text, re.VERBOSE | re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    if len(values) > 1 and (not all(values) or len(set(values)) < len(values)):
        raise UserError(f"{override} has an empty or a repeated value.")
    return values


def _folder_name(own: list[str]) -> str:
    name = hide("_".join(word.replace("=", "-", 1) for word in own))
    plain = re.sub(r"[^\w.+-]+", "-", name).strip("-.")
    return plain if plain == name and len(name) < 100 else f"{plain[-80:].lstrip('.')}-{_digest(own)[:6]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
