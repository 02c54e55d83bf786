"""Trains a tiny model on a machine's devices as a real run would, and compares it with plain fp32 on the CPU."""

import json
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import load_file
from torch import Tensor

from torchtune_neuron.backends import Backend, backend_for
from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, RunFolder
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.engine.objectives import token_loss
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.trainer import Trainer
from torchtune_neuron.utils.child import Child, report_to_parent
from torchtune_neuron.utils.console import quiet
from torchtune_neuron.utils.files import read_json, write_json

_VOCABULARY, _STEPS, _WARM_UP, _LINES_OF_A_FAILURE = 512, 6, 3, 25
_MODEL = (
    "{_component_: torchtune_neuron.models.llama3_2.llama3_2_1b, num_hidden_layers: 2, hidden_size: 256, "
    f"intermediate_size: 512, num_attention_heads: 8, num_key_value_heads: 2, vocab_size: {_VOCABULARY}}}"
)
_USUAL_PARAMETERS = 8 * 10**9  # the check uses the layout that the machine's profile gives a model this size


def compare_with_cpu(backend: Backend, processes: int) -> Iterator[tuple[str, bool]]:
    """Yields a line for each check of the device, with whether the check passed."""
    cases = [["packing=tree", "dtype=fp32"], ["packing=tree", "dtype=mixed"], ["packing=none", "dtype=mixed"]]
    if backend.has_static_flash:
        cases.append(["packing=tree", "dtype=mixed", "hardware.flash_calls=2"])
    with tempfile.TemporaryDirectory() as name:
        folder, batch_size = Path(name), max(4, processes)
        task = [*_write_task(folder, batch_size * _STEPS), f"global_batch_size={batch_size}"]
        usual = with_profiles(
            load_config(DistributedConfig, None, [*task, f"device={backend.name}"]), _USUAL_PARAMETERS
        )
        placed = [f"device={backend.name}", f"parallel.preferred_tensor={usual.parallel.preferred_tensor}"]
        write_json(
            folder / "jobs.json", {str(folder / str(n)): [*task, *placed, *case] for n, case in enumerate(cases)}
        )
        # Train on the device first, because autograd counts the devices only once, at its first backward.
        failure = _train_all(folder / "jobs.json", backend, processes)
        _train(folder / "cpu", [*task, "device=cpu", "dtype=fp32", "packing=none", "tokens_per_pass=1"])
        for number, case in enumerate(cases):
            label, output = " ".join(case), folder / str(number)
            if not (output / "seen.json").is_file():
                yield f"{label}: it did not finish\n{failure}", False
                return
            seen, pairs = read_json(output / "seen.json"), zip(_results(output), _results(folder / "cpu"), strict=True)
            errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs]
            is_close = all(error < (2e-3 if "dtype=fp32" in case else 5e-2) for error in errors)
            yield f"{label} ({seen['path']}): losses differ by {errors[0]:.1e}, gradients by {errors[1]:.1e}", is_close
            if seen["kernel_warning"]:
                yield f"{label}: {seen['kernel_warning']}", False
            late = seen["compilations"][-1] - seen["compilations"][_WARM_UP - 1]
            yield f"{label}: {seen['compilations'][-1]} compilations, {late} of them after warm-up", not late
        yield f"operators that fell back to the CPU: {', '.join(seen['fallbacks']) or 'none'}", not seen["fallbacks"]


def _write_task(folder: Path, count: int) -> list[str]:
    draw = random.Random(0)
    vocabulary = {f"t{token}": token for token in range(_VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0")).save(str(folder / "tokenizer.json"))
    prefix = draw.choices(range(_VOCABULARY), k=40)
    rows = [[*prefix, number % _VOCABULARY, *draw.choices(range(_VOCABULARY), k=50)] for number in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    given = {"model": _MODEL, "tokenizer": folder, "chat_template": "gemma", "dataset": folder / "rows.jsonl"}
    given |= {"save_every_n_steps": 1, "keep_last_n": "null", "clip_grad_norm": "null"}
    return [f"{key}={value}" for key, value in given.items()]


def _results(output: Path) -> tuple[Tensor, Tensor]:
    """Returns a run's losses, and AdamW's first moment after step 1, which is a tenth of the first gradient."""
    run = RunFolder(output)
    losses = [line["loss"] for line in run.metrics.lines()]
    moments = load_file(run.checkpoint(1) / RESUME_FOLDER / "exp_avg.safetensors")
    return torch.tensor(losses), torch.cat([moments[name].flatten() for name in sorted(moments)])


def _train_all(jobs: Path, backend: Backend, processes: int) -> str:
    """Runs the jobs until one fails, and returns the end of that failure's traceback."""
    if processes == 1:
        try:
            _train_each(jobs)
        except Exception:  # a failure goes into the report
            return _last_lines(traceback.format_exc())
        return ""
    backend.configure_environment(processes)
    arguments = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    arguments += ["-m", __name__, str(jobs), backend.name]
    printed: list[str] = []
    with Child("torch.distributed.run", arguments, on_stderr=printed.append) as child:
        child.wait()
        failures = child.failures()
    # The first failure causes the others. A process that crashed reports no failure, so fall back to its output.
    return _last_lines(failures[0] if failures else "".join(printed))


def _last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-_LINES_OF_A_FAILURE:])


def _train_each(jobs: Path) -> None:
    for output, overrides in read_json(jobs).items():
        _train(Path(output), overrides)


def _train(output: Path, overrides: list[str]) -> None:
    with quiet(), Run(load_config(DistributedConfig, None, [*overrides, f"output_dir={output}"])) as run:
        before, compilations = run.backend.compilations(), []
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        for step in Trainer(run, model, token_loss).steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
            compilations.append(run.backend.compilations() - before)
        path = [str(run.plan.mesh)]
        if run.plan.compile:
            path.append("compiled")
        if run.backend.is_plain:
            path.append("plain kernels")
        if run.backend.is_static:
            path.append("one shape")
        seen: dict[str, Any] = {"path": ", ".join(path), "compilations": compilations}
        seen["kernel_warning"] = run.backend.kernel_warning
        if run.group.is_main:
            write_json(output / "seen.json", seen | {"fallbacks": run.backend.fallbacks()})


if __name__ == "__main__":  # a worker that torchrun started
    try:
        backend_for(sys.argv[2]).start(with_process_group=True)
        _train_each(Path(sys.argv[1]))
    except Exception:
        report_to_parent(traceback.format_exc())
        raise
    torch.distributed.destroy_process_group()
