"""What the timed checks share: a random model that both sides load, a clock and a profile."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch.profiler import profile, supported_activities

from scripts.gpu_checks.visit import Visit
from torchtune_neuron.config.component import Component

GIB = 2**30
_BUILDERS = {"dense": "qwen2_5.qwen2_5_1_5b_instruct", "experts": "granite.granite3_1_1b_a400m"}
_TINY = {
    "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2,
    "num_key_value_heads": 1, "vocab_size": 512,
}  # fmt: skip
_KERNELS_SHOWN = 15


def random_model(visit: Visit, kind: str) -> tuple[Path, int]:
    """Has transformers write a bf16 model, once. Returns its folder and the size of its vocabulary."""
    with torch.device("meta"):
        builder = Component(f"torchtune_neuron.models.{_BUILDERS[kind]}", _TINY if visit.is_small else {})
        config = builder().architecture.hf_config | {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    folder, partial = visit.shared / kind, visit.folder / "model"
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device("cpu" if visit.is_small else "cuda"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
            )
        model.save_pretrained(partial)
        words = {f"t{token}": token for token in range(config["vocab_size"])}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0")).save(str(partial / "tokenizer.json"))
        settings = {"eos_token": "t1", "chat_template": "{% for m in messages %}{{ m.content }} t1 {% endfor %}"}
        (partial / "tokenizer_config.json").write_text(json.dumps(settings))
        shutil.move(partial, folder)
        del model
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return folder, config["vocab_size"]


def peer_model(folder: Path) -> Any:
    """Loads a model in transformers, without the kernels that it would otherwise download from the Hub."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).cuda()


def random_rows(count: int, length: int, vocabulary: int) -> torch.Tensor:
    """Returns the same rows every time. They share no prefix, so both sides compute every token."""
    rows = torch.randint(2, vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.arange(2, 2 + count)
    return rows


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def profiled(lines: list[str]) -> Iterator[None]:
    """Adds to `lines` how busy the GPU was, and the kernels that took the most time."""
    with profile(activities=supported_activities()) as profiler:
        start = now()
        yield
        seconds = now() - start
    on_gpu = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event for event in on_gpu if not event.is_user_annotation]
    kernels.sort(key=lambda event: -event.self_device_time_total)
    busy, launches = sum(event.self_device_time_total for event in kernels), sum(event.count for event in kernels)
    lines.append(f"{launches:,} kernels took {busy / 1e3:,.1f} ms of {seconds * 1e3:,.1f} ms, under the profiler")
    for event in kernels[:_KERNELS_SHOWN]:
        lines.append(f"{event.self_device_time_total / 1e3:9.1f} ms {event.count:6} x {event.key[:110]}")
