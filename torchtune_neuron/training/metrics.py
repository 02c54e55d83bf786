"""metrics.jsonl, the progress bar, the curves, and the loggers that mirror them."""

import math
import time
from collections.abc import Callable
from typing import Any

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.step_log import Line, numbers
from torchtune_neuron.engine.step import Step
from torchtune_neuron.training.curves import curve_of, draw_curves
from torchtune_neuron.training.loggers import Loggers
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import TuneError

# Called in every process, with each line. The Ray launcher listens here.
listeners: list[Callable[[dict[str, Any]], None]] = []


class Metrics:
    """Records each step. A step's numbers stay on the device until `flush`, so that the host waits for it only then."""

    def __init__(self, folder: RunFolder, loggers: Loggers, backend: Backend, steps: range, *, is_main: bool) -> None:
        """`steps` are those that remain."""
        self._folder, self._log, self._loggers, self._backend = folder, folder.metrics, loggers, backend
        self._writes = is_main and not backend.only_traces
        self._pending: list[Step] = []
        self._last: Line = {}  # of the file
        if self._writes:
            self._log.file.touch()
            for line in self._log.lines():
                self._last = line
        total = steps.stop - 1
        self._bar = progress(total=total, initial=min(steps.start - 1, total), unit="step", smoothing=0.1)
        self.restart_clock()

    def restart_clock(self) -> None:
        """Starts timing anew, so that validation and saving do not count as a step's time."""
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
        # A policy's loss is near 0 whether it learns or not.
        lead = f"reward {line['reward']:.4f}" if "reward" in line else f"loss {line['loss']:.4f}"
        self._bar.set_postfix_str(f"{lead}, {line['tokens'] / seconds:,.0f} tokens/s", refresh=False)
        self._bar.update(len(steps))

    def add_validation(self, step: int, values: dict[str, float]) -> None:
        log.info(f"Step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items()))
        self._publish({"step": step, **values})

    def close(self) -> None:
        self._bar.close()

    def draw_curves(self) -> None:
        if not self._last:
            return
        lines = list(map(numbers, self._log.lines()))
        lead = "reward" if "reward" in lines[0] else "loss"
        panels = {name: {"training": curve_of(lines, name)} for name in (lead, "lr", "grad_norm")}
        if validation := curve_of(lines, f"val_{lead}"):
            panels[lead]["validation"] = validation
        draw_curves(panels, self._folder.curves_file)

    def _publish(self, news: dict[str, Any]) -> None:
        """A validation's values join the line of their step."""
        if self._writes:
            line = {name: _finite(value) for name, value in news.items()}
            if self._last.get("step") == line["step"]:
                self._log.add_to_last(self._last, line)
                self._last |= line
            else:
                self._log.append([line])
                self._last = line
        self._loggers.log_dict({name: value for name, value in news.items() if name != "step"}, news["step"])
        for listener in listeners:
            listener(news)


def _finite(value: Any) -> Any:
    """Returns a plain number, or None in place of NaN, which JSON lacks."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
