"""The parts of `scripts/gpu`, and the checks in each."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    function: str  # in this package, as `module.function`
    arguments: tuple[str, ...] = ()


class Part(NamedTuple):
    summary: str
    checks: tuple[Check, ...]
    is_timed: bool = False  # its checks run one at a time, with the GPU to themselves


def _runs(*names: str) -> tuple[Check, ...]:
    return tuple(Check(name, "tiny_runs.train", (name,)) for name in names)


def _beside_transformers(function: str, *arguments: str) -> tuple[Check, ...]:
    return Check("ours", f"{function}.ours", arguments), Check("transformers", f"{function}.peer", arguments)


PARTS = {
    "doctor": Part("`tune doctor`", (Check("doctor", "tiny_runs.doctor"),)),
    "recipes": Part(
        "two steps of each recipe on a tiny model, beside the CPU's",
        _runs(
            "full_finetune_single_device", "full_finetune_distributed", "dpo", "kto", "reward_model", "distill", "grpo"
        ),
    ),
    "options": Part(
        "the same for other layers and options, and `tune generate` and `tune eval`",
        (
            *_runs("qlora", "experts", "experts_qlora", "delta_layers", "cpu_offload", "fp16", "uncompiled"),
            Check("inference", "tiny_runs.inference"),
        ),
    ),
    "training": Part("Qwen 2.5 1.5B, all weights", _beside_transformers("training", "dense", "full"), True),
    "decoding": Part("Qwen 2.5 1.5B, 64 rows of 512 tokens", _beside_transformers("decoding", "dense"), True),
    "lora": Part("Qwen 2.5 1.5B with LoRA, beside PEFT", _beside_transformers("training", "dense", "lora"), True),
    "experts": Part("Granite 3.1 1B-A400M, all weights", _beside_transformers("training", "experts", "full"), True),
    "tests": Part("the tests that can use a real GPU", (Check("pytest", "tiny_runs.tests"),), True),
}
