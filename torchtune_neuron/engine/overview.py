"""The few lines that describe a run as it starts. `tune plan` prints the details."""

from torchtune_neuron.job.job import Job
from torchtune_neuron.planning.plan import Plan, gib


def overview(job: Job, plan: Plan) -> list[str]:
    config = job.config
    trained = "all weights"
    if job.regime == "lora" or plan.trained_parameters < job.base.architecture.parameters:
        trained = f"{plan.trained_parameters / 1e6:,.1f} million {'LoRA ' if job.regime == 'lora' else ''}parameters"
    training = [trained, f"{plan.steps:,} {'step' if plan.steps == 1 else 'steps'}"]
    training += [
        f"{key}={size}" for key in ("global_batch_size", "global_batch_tokens") if (size := getattr(config, key))
    ]
    if job.rounding:
        training.append(f"qat={job.rounding.grid.name}")
    if (lr := getattr(config.optimizer, "lr", None)) is not None:
        training.append(f"optimizer.lr={lr:g}")

    memory = gib(plan.memory.peak) + (f" of {gib(plan.budget)}" if plan.budget else "")
    device = [f"{plan.device} in {config.dtype}", f"about {memory}{' each' if plan.mesh.devices > 1 else ''}"]
    options = {
        "activation checkpointing": plan.recompute,
        "compiled": plan.compile,
        "fp8": plan.fp8,
        f"{gib(plan.host_memory)} offloaded to the host": plan.host_memory,
    }
    device += [name for name, is_on in options.items() if is_on]
    lines = [f"Training: {', '.join(training)}", f"Device: {', '.join(device)}"]
    if plan.mesh.devices > 1:
        lines.append(f"Layout: {plan.mesh}")
    return [*lines, *plan.notes]
