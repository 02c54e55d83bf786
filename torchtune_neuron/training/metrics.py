"""Writes each step's metrics to metrics.jsonl, the progress bar, the curves and the loggers."""

import math
import time
from collections.abc import Callable
from typing import Any

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.step_log import Line, numbers
from torchtune_neuron.engine.step import Step
from torchtune_neuron.training.curves import INITIAL, draw_curves, judged_by, panels_of
from torchtune_neuron.training.loggers import Loggers
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import TuneError

# Every process calls these with each line of metrics. The Ray launcher adds its listener here.
listeners: list[Callable[[dict[str, Any]], None]] = []


class Metrics:
    """Records each step. Results stay on the device until `flush`, so the host waits for the device only then."""

    def __init__(self, folder: RunFolder, loggers: Loggers, backend: Backend, steps: range, *, is_main: bool) -> None:
        """`steps` are the steps that remain to be trained."""
        self._folder, self._log, self._loggers, self._backend = folder, folder.metrics, loggers, backend
        self._writes = is_main and not backend.only_traces
        self._pending: list[Step] = []
        self._initial: dict[str, float] = {}  # the untrained model's validation, until step 1's line is written
        self._last: Line = {}  # the last line of metrics.jsonl
        if self._writes:
            self._log.file.touch()
            for line in self._log.lines():
                self._last = line
        total = steps.stop - 1
        self._bar = progress(total=total, initial=min(steps.start - 1, total), desc="Training", unit=" steps")
        self.restart_clock()

    def restart_clock(self) -> None:
        """Restarts the step timer, so that validation and saving do not count toward a step's time."""
        self._since = time.perf_counter()

    def add(self, step: Step) -> None:
        self._pending.append(step)

    def flush(self) -> None:
        steps, self._pending = self._pending, []
        if not steps:
            return
        results = [step.means() for step in steps]
        seconds = (time.perf_counter() - self._since) / len(steps)
        self.restart_clock()
        for step, means in zip(steps, results, strict=True):
            norm = means.pop("grad_norm")
            line: dict[str, Any] = {"step": step.number, **means, **step.record}
            line |= {
                "grad_norm": norm,
                "seconds": round(seconds, 6),
                "peak_memory": self._backend.peak_memory(),
            }
            if not (math.isfinite(line["loss"] + norm) or self._backend.only_traces):
                raise TuneError(
                    f"Step {step.number} has a loss of {line['loss']} and a gradient norm of {norm}, so the run stops "
                    "without saving it. Try a lower optimizer.lr, or dtype=mixed."
                )
            self._publish(line)
        name = judged_by(line)[0]
        self._bar.set_postfix_str(f"{name} {line[name]:.4f}, {line['tokens'] / seconds:,.0f} tokens/s", refresh=False)
        self._bar.update(len(steps))

    def add_validation(self, step: int, values: dict[str, float]) -> None:
        log.info(f"Step {step}: {_listed(values)}")
        self._publish({"step": step, **values})

    def add_initial_validation(self, values: dict[str, float]) -> None:
        """Records the validation before step 1. Each line of the log is a trained step, so it joins step 1's line."""
        log.info(f"Before training: {_listed(values)}")
        self._initial = {INITIAL + name: value for name, value in values.items()}
        self._loggers.log_dict(values, 0)

    def close(self) -> None:
        self._bar.close()

    def draw_curves(self) -> None:
        if self._last:
            draw_curves(panels_of(list(map(numbers, self._log.lines()))), self._folder.curves_file)

    def _publish(self, values: dict[str, Any]) -> None:
        """Writes a line of metrics. Validation metrics are added to the existing line of their step."""
        if self._writes:
            line = {name: _finite(value) for name, value in (values | self._initial).items()}
            self._initial = {}
            if self._last.get("step") == line["step"]:
                self._log.add_to_last(self._last, line)
                self._last |= line
            else:
                self._log.append([line])
                self._last = line
        self._loggers.log_dict({name: value for name, value in values.items() if name != "step"}, values["step"])
        for listener in listeners:
            listener(values)


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())


def _finite(value: Any) -> Any:
    """Returns a plain number, or None for NaN and infinity, which JSON cannot represent."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
