"""Show a job's memory use, parallel layout and compute on any hardware, without downloading weights."""

import argparse
import json

from torchtune_neuron.cli.arguments import add_config, config_of
from torchtune_neuron.utils.console import log, show
from torchtune_neuron.utils.errors import DatasetHubError, HubError

_STEPS_SAMPLED = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON, with sizes in bytes")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.backends import backend_for
    from torchtune_neuron.config import DistributedConfig
    from torchtune_neuron.config.hardware import with_profiles
    from torchtune_neuron.job.job import job_from_sizes, prepare
    from torchtune_neuron.optim.optimizers import check_optimizer
    from torchtune_neuron.planning.planner import Planner, found_dtype, measured_workload
    from torchtune_neuron.planning.workload import Workload

    requested = config_of(arguments)
    backend = backend_for(with_profiles(requested).device)
    dtype = found_dtype(with_profiles(requested), backend)
    try:
        prepared = prepare(requested, dtype)
        job, workload = prepared.job, measured_workload(prepared, backend, _STEPS_SAMPLED)
    except HubError as error:
        if not arguments.config and isinstance(error, DatasetHubError):
            raise
        job = job_from_sizes(requested, dtype)
        workload = Workload(job.config)
        log.warning(
            f"{error}\nSo this plan is based on the model's sizes alone. It covers one step, whose samples have "
            f"{job.config.max_seq_len:,} tokens each and share no prefix."
        )
    config = job.config
    check_optimizer(config)
    devices = (config.hardware.devices or backend.local_devices() or 1) * config.hardware.nodes
    devices = devices if isinstance(config, DistributedConfig) else 1
    plan = Planner(job, workload, backend, devices, backend.planned_strategy(config.hardware, devices)).resolve()
    show(json.dumps(plan.to_json(config), indent=2) if arguments.json else "\n".join(plan.summary(config)))
    if job.lr_is_provisional and not arguments.json:
        show("A run lowers this default learning rate if the model's weights turn out to be small.")
