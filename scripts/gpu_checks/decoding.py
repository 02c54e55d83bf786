"""Times greedy decoding of 64 rows in bf16, after prompts of 448 tokens and until each row has 576.

A run that writes one token is timed too, and subtracted, so that the figures leave out the prompts.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from scripts.gpu_checks.timing import GIB, now, peer_model, profiled, random_model, random_rows
from scripts.gpu_checks.visit import Visit
from torchtune_neuron.generation.answering import sampler_for
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampling import Sampling

_PROFILED_TOKENS = 17


def ours(visit: Visit, kind: str) -> str:
    folder, vocabulary = random_model(visit, kind)
    sampler = sampler_for(replace(SavedModel(str(folder)).load("cuda", "bf16"), stop_tokens=frozenset()))

    def generate(prompts: Tensor, tokens: int) -> int:
        requests = [Request(prompt, tokens, sampling=Sampling(temperature=0)) for prompt in prompts.tolist()]
        return sum(len(completion.tokens) for (completion,) in sampler.complete(requests))

    return _measure(visit, generate, vocabulary)


def peer(visit: Visit, kind: str) -> str:
    folder, vocabulary = random_model(visit, kind)
    model = peer_model(folder)

    def generate(prompts: Tensor, tokens: int) -> int:
        ids, limits = prompts.cuda(), {"min_new_tokens": tokens, "max_new_tokens": tokens}
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **limits)
        return rows.numel() - ids.numel()

    return _measure(visit, generate, vocabulary)


def _measure(visit: Visit, generate: Callable[[Tensor, int], int], vocabulary: int) -> str:
    rows, length, tokens = (2, 8, _PROFILED_TOKENS) if visit.is_small else (64, 448, 129)
    # Each call has other prompts, so that it finds none of them in a cache.
    prompts, profile = iter(random_rows(5 * rows, length, vocabulary).split(rows)), list[str]()

    def seconds(count: int) -> float:
        start = now()
        assert generate(next(prompts), count) == rows * count
        return now() - start

    figures = visit.figures
    figures["Warm-up, s"] = seconds(tokens) + seconds(1)
    figures["Prompts, s"] = seconds(1)
    step = (seconds(tokens) - figures["Prompts, s"]) / (tokens - 1)
    figures |= {"Step, ms": step * 1e3, "Tokens/s": rows / step, "Peak, GiB": torch.cuda.max_memory_allocated() / GIB}
    with profiled(profile):
        seconds(_PROFILED_TOKENS)
    return "\n".join([f"The prompts and {_PROFILED_TOKENS} tokens:", *profile])
