"""Translates each of torchtune's component sections to our keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.torchtune.names import refuse, refuse_by_word
from torchtune_neuron.utils.errors import UserError, suggest

Keys = Iterator[tuple[str, Any]]  # dotted keys with their values
Values = dict[str, Any]

# torchtune uses a fixed chat format for each family, whatever template the model has.
_TEMPLATES = {"llama3": "llama3", "llama2": "llama2", "mistral": "llama2", "gemma": "raw", "qwen": "chatml"}
_LORA = {
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_dora": "dora",
    "quantize_base": "quantize_base",
}
_LORA_TARGETS = ("lora_attn_modules", "apply_lora_to_mlp", "apply_lora_to_output")
_SIZES = (
    "vocab_size", "num_layers", "num_heads", "num_kv_heads", "embed_dim", "intermediate_dim", "max_seq_len",
    "attn_dropout", "norm_eps", "rope_base", "head_dim", "scale_factor", "tie_word_embeddings",
)  # fmt: skip
_LOGGERS = {"WandBLogger": "wandb", "TensorBoardLogger": "tensorboard", "MLFlowLogger": "mlflow"}


def split(section: Any, key: str, known: tuple[str, ...] | None = None) -> tuple[str, Values]:
    """Splits a section into its component's path and its arguments."""
    if not isinstance(section or {}, dict):
        raise UserError(f"{key} must be a map with {COMPONENT_KEY}, not {section!r}.")
    arguments = dict(section or {})
    component = str(arguments.pop(COMPONENT_KEY, ""))
    for name in arguments:
        if known and name not in known:
            raise UserError(f"Unknown key '{key}.{name}'. {suggest(name, known)}")
    return component, arguments


def model(theirs: Values, needless: list[str]) -> Keys:
    component = split(theirs.get("model"), "model")[0]
    if "vision" in component:
        refuse_by_word("vision")
    if component and (
        not re.match(r"torchtune\.models\.(code_llama|llama[23]|mistral|gemma|qwen[23])", component)
        or re.search("classifier|reward|moe", component)
    ):
        refuse(
            f"the model {component}. torchtune configs are translated for Llama, Mistral, Gemma and Qwen text models"
        )
    arguments = split(theirs.get("model"), "model", (*_LORA, *_LORA_TARGETS, *_SIZES))[1]
    for key, ours in (
        ("checkpointer", "model"),
        ("teacher_checkpointer", "distill.teacher"),
        ("ref_checkpointer", "dpo.reference"),
    ):
        checkpointer, given = split(theirs.get(key), key)
        if "checkpoint_dir" in given:
            folder = Path(given["checkpoint_dir"])
            # Meta's repositories have Meta's format in original/, and the Hugging Face format in its parent folder.
            is_metas = checkpointer.endswith("MetaCheckpointer") and folder.name == "original"
            if ours != "dpo.reference" or folder != Path(theirs.get("checkpointer", {}).get("checkpoint_dir", "")):
                yield ours, str(folder.parent if is_metas else folder)
        needless += [f"{key}.{name}" for name in ("checkpoint_files", "model_type") if name in given]
    needless += [f"model.{name}" for name in arguments if name in _SIZES]

    builder = component.rpartition(".")[2]
    if builder.startswith(("lora_", "qlora_")):
        arguments = {"lora_rank": 8, "lora_alpha": 16} | arguments
    if builder.startswith("qlora_"):
        arguments.setdefault("quantize_base", True)
    yield from ((f"lora.{ours}", arguments[key]) for key, ours in _LORA.items() if key in arguments)
    if any(key in arguments for key in _LORA_TARGETS):
        attention = [
            name.replace("output_proj", "o_proj")
            for name in arguments.get("lora_attn_modules", ["q_proj", "v_proj", "o_proj"])
        ]
        mlp = ["gate_proj", "up_proj", "down_proj"] if arguments.get("apply_lora_to_mlp", not builder) else []
        head = ["lm_head"] if arguments.get("apply_lora_to_output") else []
        yield "lora.targets", attention + mlp + head
    if theirs.get("save_adapter_weights_only"):
        yield "lora.merge", False


def tokenizer(theirs: Values) -> Keys:
    known = ("path", "max_seq_len", "merges_file", "special_tokens_path", "prompt_template", "truncation_type")
    component, arguments = split(theirs.get("tokenizer"), "tokenizer", known)
    if arguments.get("prompt_template") or arguments.get("special_tokens_path"):
        refuse("tokenizer.prompt_template or special_tokens_path. Use chat_template=FILE.jinja and added_tokens")
    if template := next((ours for family, ours in _TEMPLATES.items() if family in component), None):
        yield "chat_template", template if "prompt_template" not in arguments or template != "llama2" else "raw"
    elif component:
        refuse(f"the tokenizer {component}")
    if arguments.get("max_seq_len"):
        yield "max_seq_len", arguments["max_seq_len"]
    if path := Path(arguments["path"]) if "path" in arguments else None:
        folder = Path((theirs.get("checkpointer") or {}).get("checkpoint_dir", "/nowhere"))
        if not path.is_relative_to(folder):
            yield "tokenizer", str(path.parent if path.name == "vocab.json" else path)


def optimizer(theirs: Values, needless: list[str], devices: int) -> Keys:
    component, arguments = split(theirs.get("optimizer"), "optimizer")
    name = component.rpartition(".")[2]
    if component and not re.fullmatch(r"(Paged)?AdamW(8bit|32bit)?", name):
        yield "optimizer", theirs["optimizer"]
        if theirs.get("optimizer_in_bwd"):
            needless.append("optimizer_in_bwd")
        return
    needless += [f"optimizer.{key}" for key in ("fused", "foreach") if arguments.pop(key, None) is not None]
    defaults = {"lr": 1e-3, "weight_decay": 0.01} if component else {}
    yield from ((f"optimizer.{key}", value) for key, value in (defaults | arguments).items())
    if name.endswith("8bit"):
        yield "optimizer.state_bits", 8
    if theirs.get("optimizer_in_bwd"):
        if devices > 1:
            needless.append("optimizer_in_bwd")
        else:
            yield from (("optimizer.in_backward", True), ("clip_grad_norm", theirs.get("clip_grad_norm")))


def schedule(theirs: Values) -> Keys:
    component, arguments = split(theirs.get("lr_scheduler"), "lr_scheduler", ("num_warmup_steps", "num_cycles"))
    is_other_schedule = component and not component.endswith("get_cosine_schedule_with_warmup")
    if is_other_schedule or arguments.get("num_cycles", 0.5) != 0.5:
        refuse(f"the schedule {component} with these arguments. Use lr_scheduler=constant, linear or cosine")
    if component or arguments:
        yield (
            "lr_scheduler",
            {"name": "cosine", "warmup_steps": arguments.get("num_warmup_steps", 0), "warmup_from_zero": True},
        )
    elif "lr_scheduler" in theirs:
        yield "lr_scheduler", "constant"


def loss(theirs: Values, needless: list[str]) -> Keys:
    component, arguments = split(theirs.get("loss"), "loss")
    name = component.rpartition(".")[2]
    if name == "DPOLoss" or (not name and "beta" in arguments):
        yield from ((f"dpo.{key}", value) for key, value in ({"beta": 0.1} | arguments).items())
    elif name in ("", "CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss") and not arguments.get(
        "label_smoothing"
    ):
        if "loss" in theirs:
            needless.append("loss")
    else:
        refuse(f"the loss {component}. A copied recipe can have any objective: see docs/recipes.md")
    if (kd_loss := split(theirs.get("kd_loss"), "kd_loss")[0]) and "ForwardKL" not in kd_loss:
        refuse(f"the loss {kd_loss}. Distillation uses forward KL")


def logger(theirs: Values, needless: list[str]) -> Keys:
    component, arguments = split(theirs.get("metric_logger"), "metric_logger")
    name = component.rpartition(".")[2]
    if name in _LOGGERS:
        project = arguments.get("project") or arguments.get("experiment_name")
        yield "metric_logger", {"name": _LOGGERS[name], **({"project": project} if project else {})}
    elif name in ("", "DiskLogger", "StdoutLogger"):
        if "metric_logger" in theirs:
            needless.append("metric_logger")
    elif component.startswith("torchtune."):
        refuse(f"{name}. It logs to metrics.jsonl, TensorBoard, W&B and MLflow")
    else:
        yield "metric_logger", theirs["metric_logger"]
