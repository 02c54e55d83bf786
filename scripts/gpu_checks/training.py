"""Times training steps of 16 rows of 2,048 tokens in bf16: ours by default, and a plain transformers loop."""

import gc
import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from scripts.gpu_checks.timing import GIB, now, peer_model, profiled, random_model, random_rows
from scripts.gpu_checks.visit import Skipped, Visit
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.training import Run, Trainer, token_loss

_RANK, _LR = 16, 1e-5
_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def ours(visit: Visit, kind: str, method: str) -> str:
    folder, batches = _task(visit, kind)
    rows = visit.folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batches.flatten(0, 1).tolist()))
    settings = {"model": folder, "dataset": rows, "output_dir": visit.folder / "run", "device": "cuda", "dtype": "bf16"}
    settings |= {"global_batch_size": batches.shape[1], "shuffle": False, "optimizer.lr": _LR}
    if method == "lora":
        settings |= {"lora.rank": _RANK, "lora.targets": json.dumps(_TARGETS)}
    with Run(load_config(Config, None, [f"{key}={value}" for key, value in settings.items()])) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()

        def steps() -> Iterator[float]:
            for step in Trainer(run, model, token_loss).steps():
                for forest in step.passes():
                    step.backward(token_loss(model, forest))
                step.update()
                yield step.means()["loss"]

        profile = _measure(visit, steps(), batches)
        figures, plan = visit.figures, run.plan
        figures["Planned peak, GiB"] = plan.memory.peak / GIB
        figures["Peak over plan"] = figures["Peak, GiB"] / figures["Planned peak, GiB"]
        figures["TFLOP/s"] = plan.flops / plan.tokens * figures["Tokens/s"] / 1e12
        return "\n".join([*plan.summary(run.config), *profile])


def peer(visit: Visit, kind: str, method: str) -> str:
    """Uses SDPA and fused AdamW, with the largest micro-batch that fits."""
    if method == "lora" and not find_spec("peft"):
        raise Skipped("PEFT is not installed.")
    folder, batches = _task(visit, kind)
    for rows in (8, 4, 2, 1):
        torch.cuda.reset_peak_memory_stats()
        try:
            profile = _measure(visit, _peer_steps(folder, method, batches, rows), batches)
            return "\n".join([f"Micro-batches of {min(rows, batches.shape[1])} rows", *profile])
        except torch.OutOfMemoryError:
            print(f"Micro-batches of {rows} rows do not fit.")
        gc.collect()
        torch.cuda.empty_cache()
    raise Skipped("Not even one row fits.")


def _peer_steps(folder: Path, method: str, batches: Tensor, rows: int) -> Iterator[float]:
    model = peer_model(folder).train()
    if method == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=_TARGETS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LR, weight_decay=0, fused=True)
    for batch in batches.cuda():
        losses = []
        for part in batch.split(rows):
            losses.append(model(input_ids=part, labels=part, use_cache=False).loss * len(part) / len(batch))
            losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield torch.stack(losses).sum().item()


def _task(visit: Visit, kind: str) -> tuple[Path, Tensor]:
    """Returns the model's folder, and the tokens of each step."""
    folder, vocabulary = random_model(visit, kind)
    steps, rows, length = (4, 2, 64) if visit.is_small else (10, 16, 2048)
    return folder, random_rows(steps * rows, length + 1, vocabulary).view(steps, rows, -1)


def _measure(visit: Visit, losses: Iterator[float], batches: Tensor) -> list[str]:
    """Warms up for two steps, times all the others but the last, and returns a profile of that one."""
    figures, start, timed, profile = visit.figures, now(), len(batches) - 3, list[str]()
    figures["First loss"], _ = next(losses), next(losses)
    figures["Warm-up, s"], start = now() - start, now()
    for _ in range(timed):
        next(losses)
    figures["Tokens/s"] = timed * batches[0, :, 1:].numel() / (now() - start)
    figures["Peak, GiB"] = torch.cuda.max_memory_allocated() / GIB
    with profiled(profile):
        next(losses)
    return profile
