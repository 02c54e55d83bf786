"""Runs any recipe through Ray Train. Ray starts the workers and their process group, and the recipe joins it."""

import logging
import os
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchtune_neuron.backends import Backend, backend_of_ray
from torchtune_neuron.backends.backend import set_defaults
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config, DistributedConfig, load_config
from torchtune_neuron.config.schema import RaySection
from torchtune_neuron.job.job import prepare
from torchtune_neuron.launcher.ray_reports import PacedReports
from torchtune_neuron.planning.planner import found_dtype, plan_ahead
from torchtune_neuron.training import metrics
from torchtune_neuron.training.recipe import load_recipe, schema_of
from torchtune_neuron.training.storage import output
from torchtune_neuron.training.storage.checkpoints import find_start
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.utils.compiling import PLAIN_KERNELS
from torchtune_neuron.utils.console import log, quiet, showing_log
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.files import read_text, write_text


def run_on_ray(recipe: Path, file: str | None, overrides: list[str], config: Config, backend: Backend) -> None:
    section = config.ray
    assert section is not None
    if not find_spec("ray"):
        raise UserError("The ray section needs Ray: pip install 'ray[train]'")
    if section.workers > 1 and not isinstance(config, DistributedConfig):
        raise UserError(f"This recipe runs on one device, and ray.workers is {section.workers}. Use the sft recipe.")
    if not backend.runs_on_ray:
        raise UserError(f"device={backend.name} does not run under the ray section. Start `tune run` on each node.")
    folder = output.choose_output_dir(config)
    find_start(config, folder)  # workers always resume, so refuse another run's folder here
    if (url := config.remote_dir) and not config.resume_from_checkpoint:
        Mirror(url, folder).refuse_another_run()
    resources = section.resources_per_worker or {backend.ray_resource: 1}
    backend = backend_of_ray(resources, backend)

    if not section.address:
        with quiet():  # the workers would find a mistake too, but only after Ray has started
            plan_ahead(prepare(config, found_dtype(config, backend)), backend, section.workers)
    set_defaults(RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, UserCallback
    from ray.train.torch import TorchConfig, TorchTrainer

    class Reports(UserCallback):
        def after_report(self, run_context: object, metrics: list[dict[str, Any]], checkpoint: object) -> None:
            ray.get(board.post.remote(report=metrics[0]))

    try:
        _connect(section)
        _require_resources(section, resources)
        board = ray.remote(num_cpus=0)(_Board).remote()
        job = {
            "recipe": read_text(recipe),
            "file": file,
            "text": read_text(Path(file)) if file and Path(file).is_file() else None,
            "overrides": [*overrides, f"output_dir={folder}", f"device={backend.name}"],
            "cwd": os.getcwd(),
            "board": board,
        }
        TorchTrainer(
            _work,
            train_loop_config=job,
            torch_config=TorchConfig(backend=backend.process_group),
            scaling_config=ScalingConfig(
                num_workers=section.workers, use_gpu=backend.ray_resource == "GPU", resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=f"{folder.name}-{time.strftime('%Y%m%d-%H%M%S')}",
                storage_path=section.storage_path or str(RunFolder(folder).ray_storage),
                failure_config=FailureConfig(max_failures=section.retries),
                callbacks=[Reports()],
                worker_runtime_env={"env_vars": _environment(backend)},
            ),
        ).fit()
        posted = ray.get(board.post.remote())
    except TrainingFailedError as error:
        lost = (TuneError.exit_status, f"The run failed on Ray (ray.retries={section.retries}): {error}")
        posted = {"failure": lost} | ray.get(board.post.remote())
    finally:
        ray.shutdown()
    if "failure" in posted:
        status, message = posted["failure"]
        raise (UserError if status == UserError.exit_status else TuneError)(message)
    if "report" in posted:
        log.info("Ray's last report: " + ", ".join(f"{name} {value:.6g}" for name, value in posted["report"].items()))


class _Board:
    """An actor that outlives the workers, through which they report metrics and failures to the launcher."""

    def __init__(self) -> None:
        self._posted: dict[str, Any] = {}

    def post(self, **values: Any) -> dict[str, Any]:
        self._posted |= values
        return self._posted


def _connect(section: RaySection) -> None:
    import ray

    if section.address:
        try:
            ray.init(address=section.address)
        except (ConnectionError, ValueError):
            raise UserError(f"No Ray cluster answers at ray.address={section.address}.") from None
    else:
        # Despite its name, this variable keeps Ray on loopback on any system. Ray has read it, so set the constant too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], ray._private.ray_constants.ENABLE_RAY_CLUSTER = "0", False
        # Without a dashboard, this logger would complain every second that it cannot find one.
        cleaner = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
        hook = {"worker_process_setup_hook": lambda: logging.getLogger(cleaner).setLevel(logging.ERROR)}
        ray.init(address="local", include_dashboard=False, runtime_env=hook)


def _require_resources(section: RaySection, per_worker: dict[str, float]) -> None:
    """Refuses a cluster that is too small for the workers. Ray itself would wait silently."""
    import ray

    give_up = time.monotonic() + section.wait_seconds
    while True:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(
            min(int(node.get(name, 0) // amount) for name, amount in per_worker.items() if amount) for node in nodes
        )
        if room >= section.workers:
            return
        total: Counter[str] = sum(map(Counter, nodes), Counter())
        shortage = (
            f"ray.workers={section.workers} with {per_worker} each do not fit: the cluster has "
            f"{ {name: total[name] for name in per_worker} }, which is room for {room}."
        )
        if time.monotonic() >= give_up:
            raise UserError(f"{shortage} Request fewer resources, or set ray.wait_seconds if the cluster will grow.")
        log.info(f"{shortage} Waiting.")
        time.sleep(min(10, section.wait_seconds))


def _environment(backend: Backend) -> dict[str, str]:
    """Returns the workers' environment variables. They must be set before Ray creates the process group."""
    defaults = backend.early_environment() | ({PLAIN_KERNELS: ""} if PLAIN_KERNELS in os.environ else {})
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _work(job: dict[str, Any]) -> None:
    """Runs in each worker, and runs again from the start after a worker is lost."""
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    if Path(job["cwd"]).is_dir():
        os.chdir(job["cwd"])
        sys.path.append(job["cwd"])
    with tempfile.TemporaryDirectory() as name, showing_log():
        recipe, file = Path(name, "recipe.py"), Path(name, "job.yaml")
        write_text(recipe, job["recipe"])
        write_text(file, job["text"] or "")
        reports = PacedReports(ray.train.report, broadcast_from_rank_zero)
        metrics.listeners[:] = [reports.add]
        try:
            main = load_recipe(recipe)
            config = load_config(schema_of(main), job["file"] if job["text"] is None else str(file), job["overrides"])
            if not config.resume_from_checkpoint or RunFolder(Path(str(config.output_dir))).checkpoints():
                config.resume_from_checkpoint = True
            if "failure" not in ray.get(job["board"].post.remote()):
                main(config)
                reports.flush()
        except TuneError as error:
            # A retry would fail the same way. Raising frees the other workers, and the retries then return at once.
            ray.get(job["board"].post.remote(failure=(error.exit_status, str(error))))
            raise
