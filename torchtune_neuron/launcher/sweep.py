"""Runs a recipe once for each point in a grid of settings. Running a sweep again does only the unfinished runs."""

import hashlib
import json
import math
import os
import re
import signal
import uuid
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torchtune_neuron.checkpoint.folders import remove_folder
from torchtune_neuron.checkpoint.run_folder import RunFolder, SweepFolder
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.config.loading import read_config
from torchtune_neuron.config.yaml_files import read_yaml
from torchtune_neuron.job.job import Prepared, prepare
from torchtune_neuron.launcher.ranking import Measure, measure_for
from torchtune_neuron.launcher.start import split_command
from torchtune_neuron.training.recipe import config_and_overrides, find_recipe, load_recipe, schema_of
from torchtune_neuron.training.storage import output
from torchtune_neuron.training.storage.checkpoints import newest_intact
from torchtune_neuron.training.storage.inputs import data_digests, model_digests
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.result import Result, state_of_finished_run
from torchtune_neuron.training.storage.resuming import changed_inputs, with_pins
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.child import TUNE, Child
from torchtune_neuron.utils.console import log, quiet
from torchtune_neuron.utils.errors import Stopped, UserError
from torchtune_neuron.utils.files import read_json_if_present, require_format, write_json
from torchtune_neuron.utils.redaction import hidden, hide

MAX_RUNS = 256
_FORMAT = 1
_HELD_OUT = 0.1
_LOCATION_KEYS = ("output_dir", "remote_dir", "resume_from_checkpoint")
_FREE_TEXT_KEYS = re.compile(r"system_prompt|\.format\b|\.columns\b|\.sheet|chat_template_kwargs|run_name|output_dir")


class Point(NamedTuple):
    folder: Path
    own: list[str]  # the overrides that distinguish it from the other points
    is_finished: bool = False


class Sweep:
    measure: Measure  # the metric that compares the runs, set once they are checked

    def __init__(self, arguments: list[str]) -> None:
        """Builds the grid from the command line. `run` checks each point's config and data before any training."""
        self._flags, self._recipe, rest = split_command(arguments)
        self._file, overrides = config_and_overrides(rest)
        self._schema = schema_of(load_recipe(find_recipe(self._recipe)))
        axes = {word.partition("=")[0]: values for word in overrides if len(values := _alternatives(word)) > 1}
        if not 1 < (size := math.prod(map(len, axes.values()))) <= MAX_RUNS:
            raise UserError(f"A sweep has 2 to {MAX_RUNS} runs, not {size:,}. Give values as optimizer.lr=1e-4,3e-4.")
        self._overrides, self._axes = overrides, axes
        grid = [
            [f"{key}={value}" for key, value in zip(axes, values, strict=True)] for values in product(*axes.values())
        ]
        with quiet():
            requested = read_config(self._schema, self._file, self._overrides_of(grid[0]))[0]
        if not requested.get("dataset_val"):
            log.info(f"Runs are compared by validation, so the sweep sets dataset_val={_HELD_OUT}.")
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
        """Returns the points that finished. A failed run is reported, and the remaining runs continue."""
        lock = output.lock(self.folder)
        try:
            points = self._checked()
            for number, point in enumerate(points):
                done = " (done)" if point.is_finished else ""
                log.info(f"\nRun {number + 1} of {len(points)}: {' '.join(point.own)}{done}")
                if not point.is_finished:
                    points[number] = point._replace(is_finished=self._train(point))
        finally:
            lock.release()
        return [point for point in points if point.is_finished]

    def _checked(self) -> list[Point]:
        if RunFolder(self.folder).holds_a_run():
            raise UserError(f"{self.folder} contains a run. Give the sweep an output_dir of its own.")
        self._claim_folder()
        points, configs, validations = [], [], set()
        for point in self.points:
            with quiet():
                configs.append(config := load_config(self._schema, self._file, self._overrides_of(point.own)))
            run = RunFolder(point.folder)
            last = run.adapter if config.lora and not config.lora.merge else run.final
            mirror = Mirror(self._remote_of(point), point.folder) if self._remote else None
            if mirror:
                mirror.restore(results_suffice=mirror.has_folder(last.name))
            validations.add(self._validation_of(run, config))
            points.append(point := point._replace(is_finished=last.is_dir()))
            if mirror and point.is_finished and not mirror.has_folder(last.name):
                _finish_upload(mirror, run)
        self.measure = measure_for(self._axes, configs, has_one_validation=len(validations) == 1)
        if self.measure.name is None:
            log.warning(f"No run will be named the best, since {self.measure.reason}.")
        return points

    def _claim_folder(self) -> None:
        """Marks the folder and `remote_dir` as a sweep's. A damaged sweep.json is rewritten, which loses nothing."""
        folder = SweepFolder(self.folder)
        file = folder.record_file
        try:
            record = read_json_if_present(file)
        except UserError:
            record = {}
        if type(record.get("format_version")) is int:
            require_format(record, _FORMAT, file)
        has_runs = bool(folder.runs())
        present = [path.name for path in (file, folder.curves_file) if path.exists()]
        if present and not (has_runs or "format_version" in record):
            raise UserError(f"{self.folder} has a {present[0]} that no sweep wrote. Choose another output_dir.")
        if has_runs and isinstance(recipe := record.get("recipe"), str) and recipe != self._recipe:
            raise UserError(f"{self.folder} was run with another recipe, {recipe}. Choose a new output_dir.")
        if self._remote:
            Mirror(self._remote, self.folder).claim_for_sweep()
        write_json(file, {"format_version": _FORMAT, "recipe": self._recipe})

    def _validation_of(self, run: RunFolder, config: Config) -> str:
        """Checks a run's data and its folder's contents. Returns a fingerprint of its validation tokens."""
        output.refuse_foreign_files(run.path)
        saved, file = None, run.config_file
        if place := newest_intact(run):
            saved = TrainerState.read(place)
        elif place := next(iter(run.results()), None):
            saved = state_of_finished_run(run)
        is_other = run.holds_a_run() and not (
            file.is_file() and _comparable(read_yaml(file)) == _comparable(config.asked)
        )
        if not is_other:
            with quiet():
                prepared = prepare(with_pins(config, saved.settings) if saved else config)
            is_other = bool(saved and place and changed_inputs(saved, place, prepared, _inputs(prepared)))
        if is_other:
            places = "output_dir and remote_dir" if self._remote else "output_dir"
            raise UserError(f"{run.path} was run with other settings or data, or another model. Choose a new {places}.")
        if prepared.data.validation is None:
            raise UserError("A sweep's runs are compared by validation, so each needs dataset_val.")
        return prepared.data.validation.fingerprint

    def _remote_of(self, point: Point) -> str:
        return f"{str(self._remote).rstrip('/')}/{point.folder.name}"

    def _overrides_of(self, own: list[str]) -> list[str]:
        chosen = dict(zip(self._axes, own, strict=True))
        return [chosen.get(word.partition("=")[0], word) for word in self._overrides]

    def _train(self, point: Point) -> bool:
        """Trains one point in a child process, so that each run starts with all of the device's memory."""
        arguments = ["run", *self._flags, self._recipe]
        if self._file:
            arguments += ["--config", self._file]
        arguments += [*self._overrides_of(point.own), f"output_dir={point.folder}", "resume_from_checkpoint=true"]
        if self._remote:
            arguments.append(f"remote_dir={self._remote_of(point)}")
        received: list[int] = []
        with Child(TUNE, arguments) as child:

            def pass_on(number: int, frame: object) -> None:
                received.append(number)
                child.stop()

            previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
            status = child.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if received:
            raise Stopped("The sweep was stopped. Run the same command to continue it.", received[0])
        if status:
            log.warning(f"The run with {' '.join(point.own)} ended with status {status}.")
        return not status


def _finish_upload(mirror: Mirror, run: RunFolder) -> None:
    """Finishes a run that was interrupted after it wrote its results and before it uploaded them."""
    result = Result.of(run)
    mirror.claim((result and result.run_id) or uuid.uuid4().hex)
    mirror.send(*run.results())
    if (spare := newest_intact(run)) and (state := TrainerState.read(spare)).is_finished and not state.optimizer:
        remove_folder(spare)


def _inputs(prepared: Prepared) -> dict[str, str]:
    return data_digests(prepared.job, prepared.data) | model_digests(prepared.job)


def _comparable(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's settings as its config.yaml stores them, without the keys that say where it writes."""
    return {key: value for key, value in hidden(values).items() if key not in _LOCATION_KEYS}


def _alternatives(override: str) -> list[str]:
    """Splits an override's value at the commas outside brackets and quotes. Free text and paths are never split."""
    key, _, text = override.partition("=")
    if _FREE_TEXT_KEYS.search(key) or os.path.exists(text):
        return [text]
    values, depth = [""], 0
    for piece in re.findall(r""" "[^"]*" | '[^']*' | . """, text, re.VERBOSE | re.DOTALL):
        if piece in "[{":
            depth += 1
        elif piece in "]}":
            depth -= 1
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
