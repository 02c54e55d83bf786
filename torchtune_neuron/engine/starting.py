"""The setup from a config to a `Runtime`, shared by `Run` and `Engine.open`."""

from dataclasses import replace

import torch.distributed as dist

from torchtune_neuron.backends import Backend
from torchtune_neuron.config import Config, DistributedConfig
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.typed import with_values
from torchtune_neuron.engine.host import host_memory, use_host_cores
from torchtune_neuron.engine.kernel_trials import trials_of
from torchtune_neuron.engine.overview import overview
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.job.job import Job, settle_lr
from torchtune_neuron.kernel_check.comparison import fall_back_if_faulty, is_worth_checking
from torchtune_neuron.optim.optimizers import check_optimizer
from torchtune_neuron.planning.plan import Plan
from torchtune_neuron.planning.planner import Planner, found_dtype
from torchtune_neuron.planning.workload import Workload
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup


def agreed_dtype(config: Config, backend: Backend, group: HostGroup) -> str:
    """Resolves `dtype: auto`. Only the main process does it, because on a CPU the answer comes from a measurement."""
    return group.on_main(lambda: found_dtype(with_profiles(config), backend))


def start_runtime(job: Job, workload: Workload, backend: Backend, group: HostGroup) -> Runtime:
    """Plans the job for the available devices, in the main process, and prints the plan.

    If the devices' tuned kernels fail their check, it switches `backend` to the plain ones, and plans again.
    Callers must use `Runtime.job` afterwards, because it has the final learning rate.
    """
    check_optimizer(job.config)
    is_distributed = isinstance(job.config, DistributedConfig)
    strategy = backend.strategy(has_process_group=is_distributed and dist.is_initialized())
    devices = backend.devices_in_process() if strategy == "spmd" and is_distributed else group.size
    on_host = host_memory(group)

    def planned(job: Job) -> tuple[Job, Plan]:
        job = _without_tuning(job) if backend.is_plain else job
        return job, group.on_main(lambda: Planner(job, workload, backend, devices, strategy).resolve(on_host))

    job, plan = planned(job)
    if is_worth_checking(backend, is_compiled=plan.compile or bool(plan.packer.most_runs)) and not backend.only_traces:
        fall_back_if_faulty(backend, trials_of(job, plan), group)
        if backend.is_plain:
            job, plan = planned(job)
    job = settle_lr(job, group)  # after planning, so that a job too large to fit is refused without its weights
    if plan.memory_inputs.cpu_offload:
        use_host_cores(group)
    runtime = Runtime(job, plan, backend, group)
    for line in overview(job, plan):
        log.info(line)
    if cache := backend.program_cache():
        log.info(f"Compiled programs are kept in {cache}")
    return runtime


def _without_tuning(job: Job) -> Job:
    if job.fp8:  # leaving it out silently would change the result
        raise UserError("fp8 needs compiled kernels, and this run uses the plain ones. Remove it.")
    return replace(job, config=with_values(job.config, {"compile": False, "hardware.flash_calls": None}))
