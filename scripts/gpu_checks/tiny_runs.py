"""The checks that ask whether the package works on this GPU at all. They use tiny models."""

import contextlib
import io
import json
import math
import os
from pathlib import Path
from typing import Any

from scripts.gpu_checks.visit import Visit
from tests.support import tiny
from torchtune_neuron import cli
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import load_config
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of

_SIZES = {
    "hidden_size": 64,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
}
_SINGLE = "full_finetune_single_device"
_TOLERANCE = 0.05  # between 16 bits on the GPU and fp32 on the CPU, unless bf16 on the CPU is nearly as far
_REWARD = "def odd(completion_ids, **others):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"
# For each check that is not named after a recipe: the model's family, and the settings of the one-device recipe.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "qlora": ("llama", {"lora.quantize_base": True}),
    "experts": ("granitemoe", {}),
    "experts_qlora": ("granitemoe", {"lora.quantize_base": True, "lora.targets": "[q_proj,experts]"}),
    "delta_layers": ("qwen3_5", {}),
    "cpu_offload": ("llama", {"parallel.cpu_offload": True}),
    "fp16": ("gemma2", {"dtype": "fp16"}),
    "uncompiled": ("gemma2", {"compile": False}),
}


def doctor(visit: Visit) -> str:
    cli.main(["doctor", "--device=cuda", f"--output={visit.folder / 'doctor.md'}"])
    return (visit.folder / "doctor.md").read_text().split("```")[1].removeprefix("text").strip()


def train(visit: Visit, name: str) -> None:
    """Runs two steps on the GPU, and compares their losses and gradient norms with the CPU's."""
    family, own = _OPTIONS.get(name, ("llama", {}))
    recipe = _SINGLE if name in _OPTIONS else name
    settings = {"model": _model(visit.folder / "model", family), "max_steps": 2, "global_batch_size": 4}
    settings |= _task(recipe, visit.folder) | {"optimizer.lr": 1e-4}
    found = _run(recipe, visit.folder / "gpu", settings | own | {"device": "cuda"})
    visit.figures["Loss"] = found[-1]["loss"]
    assert len(found) == 2
    if recipe == "grpo":  # in 16 bits it samples other completions
        assert all(math.isfinite(line["loss"]) for line in found)
        assert any(line["grad_norm"] > 0 for line in found)
        return
    adapter = {key: value for key, value in own.items() if key.startswith("lora")}
    exact, rounded = (
        _run(recipe, visit.folder / dtype, settings | adapter | {"device": "cpu", "dtype": dtype})
        for dtype in ("fp32", "bf16")
    )
    for key, title in (("loss", "Error in the loss"), ("grad_norm", "Error in the gradient norm")):
        error, on_cpu = (
            max(abs(line[key] / expected[key] - 1) for line, expected in zip(lines, exact, strict=True))
            for lines in (found, rounded)
        )
        visit.figures |= {title: error, f"{title}, CPU in bf16": on_cpu}
        assert error < max(_TOLERANCE, 3 * on_cpu), f"{title}: {error:.2g}"


def inference(visit: Visit) -> None:
    """Generates and scores in fp32, where the GPU must give the CPU's answer."""
    model, rows = _model(visit.folder / "model", "gemma2"), _task(_SINGLE, visit.folder)["dataset"]
    answers, losses = [], []
    for device in ("cuda", "cpu"):
        placed = [f"--device={device}", "--dtype=fp32"]
        answers.append(_printed("generate", model, " ".join(tiny.WORDS), "--raw", "--max-new-tokens=20", *placed))
        scores = _printed("eval", model, rows, "--limit=3", "--no-generate", "--json", *placed)
        losses.append(json.loads(scores)["model"]["loss"])
    visit.figures["Error in the loss"] = error = abs(losses[0] / losses[1] - 1)
    assert answers[0] == answers[1], answers
    assert error < 1e-3, losses


def tests(visit: Visit) -> None:
    """Runs the tests of the CUDA path. Those that need the simulated GPU skip themselves on a real one."""
    import pytest

    files = sorted(map(str, Path("tests/backends").glob("test_cuda*.py")))
    workers = max(1, min(12, (os.cpu_count() or 1) - 2))
    chosen = ["-k", "test_outputs_and_gradients_equal_the_dense"] if visit.is_small else ["--long", f"-n{workers}"]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already use every core
    assert pytest.main(["--verbose", "--tb=short", "-p", "no:cacheprovider", *chosen, *files]) == 0


def _model(folder: Path, family: str, seed: int = 0) -> Path:
    return tiny.write_model(folder, family, seed=seed, **_SIZES)


def _task(recipe: str, folder: Path) -> dict[str, Any]:
    """Writes what a recipe trains on, and returns the settings that name it."""
    rows, settings = tiny.chat_rows(8), dict[str, Any]()
    if recipe in ("dpo", "kto", "reward_model"):
        rows = tiny.pair_rows(8)
    elif recipe == "distill":
        settings = {"distill.teacher": _model(folder / "teacher", "llama", seed=1)}
    elif recipe == "grpo":
        (folder / "reward.py").write_text(_REWARD)
        rows = [{"prompt": tiny.chat(word)} for word in tiny.WORDS]
        settings = {"grpo.rewards": f"{folder}/reward.py:odd", "grpo.group_size": 4, "grpo.max_new_tokens": 3}
    return {"dataset": tiny.write_rows(folder / "rows.jsonl", rows), **settings}


def _run(recipe: str, output: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    main = load_recipe(find_recipe(recipe))
    overrides = [f"{key}={value}" for key, value in (settings | {"output_dir": output}).items()]
    main(load_config(schema_of(main), None, overrides))
    assert RunFolder(output).result()
    return list(RunFolder(output).metrics.lines())


def _printed(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(list(map(str, arguments)))
    return output.getvalue()
