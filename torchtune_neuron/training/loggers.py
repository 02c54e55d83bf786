"""Loggers for TensorBoard, Weights & Biases and MLflow. Any `_component_` with `log_dict` and `close` also works."""

import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import Config, LoggerSection, as_list
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import write_text
from torchtune_neuron.utils.redaction import hidden


class Logger(Protocol):
    def log_dict(self, payload: dict[str, float], step: int) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, section: LoggerSection, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder.tensorboard))

    def log_dict(self, payload: dict[str, float], step: int) -> None:
        for name, value in payload.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, section: LoggerSection, folder: RunFolder) -> None:
        import wandb

        record, name = folder.logger_id_file("wandb"), section.run_name or folder.path.name
        arguments = [dict([word.partition("=")[::2]]) for word in sys.argv]
        # W&B uploads the command line as metadata, so turn that off if the command contains a secret.
        settings = wandb.Settings(x_disable_meta=True) if hidden(arguments) != arguments else None
        self._run = wandb.init(
            project=section.project,
            name=name,
            dir=folder.path,
            id=_earlier_id(record),
            resume="allow",
            settings=settings,
        )
        write_text(record, self._run.id)
        # W&B's own step counter can only increase, but a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log_dict(self, payload: dict[str, float], step: int) -> None:
        self._run.log({**payload, "step": step})

    def close(self) -> None:
        self._run.finish()


class _MLflow:
    def __init__(self, section: LoggerSection, folder: RunFolder) -> None:
        import mlflow

        self._mlflow, record = mlflow, folder.logger_id_file("mlflow")
        mlflow.set_experiment(section.project)
        run = mlflow.start_run(_earlier_id(record), run_name=section.run_name or folder.path.name)
        write_text(record, run.info.run_id)

    def log_dict(self, payload: dict[str, float], step: int) -> None:
        self._mlflow.log_metrics(payload, step=step)

    def close(self) -> None:
        self._mlflow.end_run()


_LOGGERS: dict[str, Callable[[LoggerSection, RunFolder], Logger]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "mlflow": _MLflow,
}


def require_loggers(config: Config) -> None:
    for section in as_list(config.metric_logger):
        if isinstance(section, LoggerSection) and not find_spec(section.name):
            raise UserError(f"metric_logger={section.name} needs its package: pip install {section.name}")


class Loggers:
    """A run's loggers.

    If a logger cannot start, the run is refused. If one fails later, it is dropped, because the weights matter more.
    """

    def __init__(self) -> None:
        self._open: list[tuple[str, Logger]] = []

    def open(self, config: Config, folder: RunFolder) -> None:
        for section in as_list(config.metric_logger):
            name = section.path if isinstance(section, Component) else section.name
            try:
                logger = section() if isinstance(section, Component) else _LOGGERS[name](section, folder)
            except Exception as error:  # third-party code can raise anything
                raise UserError(f"metric_logger: {name} cannot start: {error}") from None
            self._open.append((name, logger))

    def log_dict(self, payload: dict[str, float], step: int) -> None:
        for name, logger in list(self._open):
            try:
                logger.log_dict(payload, step)
            except Exception as error:
                log.warning(
                    f"The logger {name} failed at step {step} ({error}). "
                    "Training continues without it, and metrics.jsonl still records every step."
                )
                self._open.remove((name, logger))

    def close(self) -> None:
        for name, logger in self._open:
            try:
                logger.close()
            except Exception as error:
                log.warning(f"The logger {name} failed while closing ({error}).")


def _earlier_id(record: Path) -> str | None:
    """Returns the logger's id for an earlier run in this folder, so that a resumed run logs to the same place."""
    text = record.read_text(encoding="ascii", errors="replace") if record.is_file() else ""
    return text if re.fullmatch(r"[\w.-]+", text) else None
