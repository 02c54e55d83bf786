"""The config keys that all recipes share, with their types and defaults. docs/config.md explains them.

A section's `shorthand` is the key that a bare value sets: `dataset=a.jsonl` means `dataset.source=a.jsonl`.
"""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from torchtune_neuron.config.component import Component
from torchtune_neuron.config.method import Method
from torchtune_neuron.config.read_only import Lockable
from torchtune_neuron.config.trl_keys import PEFT_ARGUMENTS, TRAINER_ARGUMENTS
from torchtune_neuron.config.typed import (
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Share,
    require_used,
    structure,
)
from torchtune_neuron.utils.errors import UserError

Auto = Literal["auto"]
Change = Literal["data", "model"]
Device = Literal["auto", "cpu", "cuda", "neuron", "xla", "mps", "xpu", "hpu"]


@dataclass(kw_only=True)
class DatasetSection(Lockable):
    shorthand: ClassVar[str] = "source"

    source: str | Component
    name: str | None = None
    split: str | None = None
    revision: str | None = None
    load_options: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    system_prompt: str | None = None
    prompt_style: Literal["plain", "alpaca"] = "plain"
    train_on: Literal["assistant", "last", "all"] = "assistant"
    weight: Positive = 1.0
    on_bad_row: Literal["error", "skip"] | None = None
    max_lost_share: Share | None = None
    format: dict[str, str] | None = None
    sheet: str | int | None = None  # the name of a workbook's sheet
    encoding: str | None = None  # None: UTF-8
    streaming: bool = False
    quoting: bool | None = None  # whether CSV or TSV cells may be quoted. None: detected from the file
    hidden_rows: bool = False  # whether a workbook's hidden rows are read
    image_folder: str | None = None  # what the paths of images are relative to. None: the data file's folder


@dataclass(kw_only=True)
class CheckpointerSection(Lockable):
    shorthand: ClassVar[str] = "checkpoint_dir"

    checkpoint_dir: str
    checkpoint_files: list[str] | None = None


@dataclass(kw_only=True)
class GroupSection(Lockable):
    match: str | list[str]
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None  # None: optimizer.weight_decay


@dataclass(kw_only=True)
class OptimizerSection(Lockable):
    shorthand: ClassVar[str] = "name"

    name: Literal["adamw", "muon"] = "adamw"
    lr: NonNegative | Auto = "auto"
    weight_decay: NonNegative = 0.0
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    state_bits: Literal[8] | None = None  # None: the optimizer state has the weights' dtype
    in_backward: bool = False
    momentum: BelowOne = 0.95  # only for Muon
    groups: list[GroupSection] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_used(self, "optimizer", "name", {"momentum": ("muon",)})
        if self.name == "muon" and (self.state_bits or self.in_backward):
            raise UserError(
                "optimizer.state_bits and optimizer.in_backward work only with AdamW. Remove them, or use adamw."
            )


@dataclass(kw_only=True)
class ScheduleSection(Lockable):
    shorthand: ClassVar[str] = "name"

    name: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: Natural | None = None
    warmup_ratio: Share | None = None
    warmup_from_zero: bool = False
    min_lr_ratio: Share = 0.0
    decay_ratio: Share = 0.2  # only for wsd

    def __post_init__(self) -> None:
        require_used(self, "lr_scheduler", "name", {"decay_ratio": ("wsd",)})
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise UserError("Set lr_scheduler.warmup_steps or lr_scheduler.warmup_ratio, not both.")


@dataclass(kw_only=True)
class LoRASection(Lockable):
    elsewhere: ClassVar[dict[str, str]] = PEFT_ARGUMENTS

    rank: Count = 16
    alpha: Positive | None = None  # None: twice the rank
    dropout: BelowOne = 0.0
    targets: list[str] | None = None  # None: every linear layer of the blocks
    dora: bool = False
    quantize_base: bool | str = False  # true for NF4, or the name of a weight format
    init_from: str | None = None
    train_tokens: list[str] | Auto = "auto"
    merge: bool = True


@dataclass(kw_only=True)
class VisionSection(Lockable):
    train_tower: bool = False
    max_tokens: Count | None = None  # for one image. None: the limit of the model's own processor
    fetch_urls: bool = False  # whether an image that a row gives as a web address is downloaded
    cache_gib: NonNegative = 20.0  # disk space for a frozen tower's outputs


@dataclass(kw_only=True)
class LoggerSection(Lockable):
    shorthand: ClassVar[str] = "name"

    name: Literal["tensorboard", "wandb", "mlflow"]
    project: str = "torchtune-neuron"
    run_name: str | None = None


@dataclass(kw_only=True)
class HardwareSection(Lockable):
    shorthand: ClassVar[str] = "profile"

    profile: str | list[str] = "auto"
    devices: Count | None = None  # per node. None: all that are present
    nodes: Count = 1  # for `tune plan`; a run counts its processes
    memory_gib: Positive | None = None  # per device
    host_memory_gib: Positive | None = None  # per device. None: a run queries its host
    peak_tflops: Positive | None = None
    capability: Positive | None = None  # CUDA compute capability, for `tune plan`; a run queries its GPU
    utilisation: Fraction = 0.4
    tensor_degrees: list[Count] | None = None
    topology: Literal["trn1", "trn2"] | None = None  # decides which groups of ranks can run a collective
    flash_calls: Count | None = None  # Neuron: flash-attention calls per layer and pass, in place of a dense mask
    link_gb_per_s: Positive | None = None  # one device's send bandwidth within its node
    network_gb_per_s: Positive | None = None  # one device's send bandwidth to other nodes
    host_gb_per_s: Positive = 20.0  # one device's bandwidth to and from pinned host memory
    spmd: bool = False  # XLA: one process drives all `devices`


@dataclass(kw_only=True)
class ParallelSection(Lockable):
    replicate: Count | Auto = "auto"
    shard: Count | Auto = "auto"
    tensor: Count | Auto = "auto"
    pipeline: Count | Auto = "auto"
    context: Count | Auto = "auto"
    expert: Count | Auto = "auto"  # divides shard x context, so it needs no extra devices
    preferred_tensor: Count = 1  # `auto` takes the largest degree up to this that fits the model and the devices
    reshard_after_forward: bool | Auto = "auto"
    cpu_offload: bool = False
    fuse: bool | Auto = "auto"
    sharding: dict[str, Literal["apart", "gathered"]] = field(default_factory=dict)  # by a pattern of module names


@dataclass(kw_only=True)
class OneDeviceSection(Lockable):
    """The keys of `parallel` in a recipe that runs on one device."""

    elsewhere: ClassVar[dict[str, str]] = {
        key.name: "This recipe runs on one device. Use the sft recipe, or remove the key."
        for key in fields(ParallelSection)
    }

    cpu_offload: bool = False


@dataclass(kw_only=True)
class RaySection(Lockable):
    workers: Count = 1
    resources_per_worker: dict[str, NonNegative] | None = None  # None: one device of the run's type
    storage_path: str | None = None
    retries: Natural = 3
    address: str | None = None
    wait_seconds: NonNegative = 0.0  # how long to wait for the cluster to scale up


@dataclass(kw_only=True)
class Config(Lockable):
    """The keys of a recipe on one device. A copied recipe declares its own keys in a dataclass derived from this."""

    # Advice for keys that this recipe does not have, but that users are likely to try.
    elsewhere: ClassVar[dict[str, str]] = {
        **{
            name: f"This recipe does not use it. Run the {name} recipe, or remove the key."
            for name in ("dpo", "distill", "grpo", "kto", "reward_model")
        },
        "batch_size": "Did you mean 'global_batch_size'?",
        **TRAINER_ARGUMENTS,
    }
    default_lr: ClassVar[dict[str, float]] = {"full": 2e-5, "lora": 2e-4, "scratch": 3e-4}

    model: str | Component
    model_revision: str | None = None
    checkpointer: Component | CheckpointerSection | None = None
    tokenizer: str | None = None
    added_tokens: list[str] = field(default_factory=list)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    chat_template_date: str | None = None

    dataset: DatasetSection | list[DatasetSection]
    dataset_val: Fraction | DatasetSection | list[DatasetSection] | None = None
    on_bad_row: Literal["error", "skip"] = "error"
    max_lost_share: Share = 0.05
    max_seq_len: Count | None = None
    packing: Literal["auto", "tree", "none", "concat"] = "auto"

    global_batch_size: Count | None = None  # None: chosen from the dataset's size, unless global_batch_tokens is set
    global_batch_tokens: Count | None = None
    epochs: Count | None = None  # None: 1, or as many as max_steps needs
    max_steps: Count | None = None
    max_steps_per_epoch: Count | None = None
    shuffle: bool = True
    drop_last: bool = False
    seed: Natural = 0

    optimizer: Component | OptimizerSection = field(default_factory=OptimizerSection)
    lr_scheduler: ScheduleSection = field(default_factory=ScheduleSection)
    clip_grad_norm: Positive | None = 1.0
    lora: LoRASection | None = None
    qat: Literal["q4_0", "q5_0"] | None = None
    freeze: str | list[str] = field(default_factory=list)
    router_loss_weight: NonNegative = 0.0
    vision: VisionSection = field(default_factory=VisionSection)

    device: Device = "auto"
    hardware: HardwareSection = field(default_factory=HardwareSection)
    dtype: Literal["auto", "fp32", "bf16", "mixed", "fp16"] = "auto"
    fp8: bool = False
    tokens_per_pass: Count | Auto = "auto"
    compile: bool | Auto = "auto"
    activation_checkpointing: bool | Literal["auto", "selective"] = "auto"
    activation_offloading: bool = False
    parallel: OneDeviceSection = field(default_factory=OneDeviceSection)
    modules: dict[str, str] = field(default_factory=dict)  # a pattern of module names -> a class
    ray: RaySection | None = None

    output_dir: str | None = None
    remote_dir: str | None = None
    save_in_background: bool = True  # only if host memory has room for a copy of the state
    save_every_n_steps: Count | None = None
    save_every_n_epochs: Count | None = None
    save_every_n_minutes: Positive | None = 30.0
    keep_last_n: Count | None = 2
    save_only_model: bool = False
    export_every_epoch: bool = False
    resume_from_checkpoint: bool | str = False
    resume_with_changed: Change | list[Change] = field(default_factory=list)

    run_val_every_n_steps: Count | None = None
    val_answers: Natural = 3  # how many validation prompts to generate answers for at each validation
    load_best_model_at_end: bool = False
    early_stopping_patience: Count | None = None
    log_every_n_steps: Count = 1
    metric_logger: Component | LoggerSection | list[Component | LoggerSection] | None = None

    # The keys that the user gave, before defaults are added and references are resolved.
    asked: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.global_batch_size and self.global_batch_tokens:
            raise UserError("Set global_batch_size or global_batch_tokens, not both; null clears one of them.")
        optimizer_groups(self)
        if self.dataset == []:
            raise UserError("dataset is an empty list. Name at least one file, folder or Hub id.")
        if self.checkpointer and isinstance(self.model, str):
            raise UserError("checkpointer is only for a model builder. Remove it when model is a Hub id or a folder.")
        if self.resume_from_checkpoint and not self.output_dir:
            raise UserError("resume_from_checkpoint needs output_dir, the folder that the run writes to.")
        for key in ("run_val_every_n_steps", "load_best_model_at_end", "early_stopping_patience"):
            if getattr(self, key) and not self.dataset_val:
                raise UserError(f"{key} needs validation data. Set dataset_val to a file, or a fraction such as 0.05.")
        if self.packing == "concat" and self.training_method().row_kind.needs_pairs:
            raise UserError("packing=concat would let one answer of a pair see the other. Use packing=auto.")
        if self.activation_offloading and self.activation_checkpointing in (False, "selective"):
            raise UserError(
                "activation_offloading moves checkpointed activations to host memory, so it needs "
                "activation_checkpointing=true."
            )
        if self.lora and isinstance(self.model, Component) and not self.checkpointer:
            raise UserError("lora adapts trained weights, and this model has none. Add checkpointer=FOLDER.")
        if self.steps_in_backward and (self.clip_grad_norm or self.dtype == "fp16"):
            raise UserError(
                "optimizer.in_backward updates each weight before all gradients are known, so it cannot clip gradients "
                "or scale the loss. Set clip_grad_norm=null, and a dtype other than fp16."
            )

    def training_method(self) -> Method:
        return Method(rows="chats", default_lr=self.default_lr, lr_follows_width=self.default_lr is Config.default_lr)

    @property
    def steps_in_backward(self) -> bool:
        return isinstance(self.optimizer, OptimizerSection) and self.optimizer.in_backward


@dataclass(kw_only=True)
class DistributedConfig(Config):
    """The keys of a recipe that runs on any number of devices."""

    parallel: ParallelSection = field(default_factory=ParallelSection)  # type: ignore[assignment]


@dataclass(kw_only=True)
class XLAConfig(DistributedConfig):
    device: Literal["xla"] = "xla"


def as_list(value: Any) -> list[Any]:
    """Returns the entries of a key that takes null, one value or a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def parallel_of(config: Config) -> ParallelSection:
    if isinstance(config.parallel, OneDeviceSection):
        return ParallelSection(cpu_offload=config.parallel.cpu_offload)
    return config.parallel or ParallelSection()


def vision_of(config: Config) -> VisionSection:
    return built_in_value(config, "vision") or VisionSection()


def optimizer_groups(config: Config) -> list[GroupSection]:
    """Returns `optimizer.groups`, which may also appear beside a `_component_`."""
    if isinstance(config.optimizer, OptimizerSection):
        return config.optimizer.groups
    return structure(config.optimizer.arguments.get("groups", []), list[GroupSection], "optimizer.groups")


def uses_muon(config: Config) -> bool:
    optimizer = config.optimizer
    return optimizer.path == "torch.optim.Muon" if isinstance(optimizer, Component) else optimizer.name == "muon"


def built_in_value(config: Config, key: str) -> Any:
    """Returns a built-in key's value, or None if the recipe redeclares the key.

    A recipe copied from an earlier release may have its own key of this name, whose meaning is not ours.
    """
    return getattr(config, key) if config.__dataclass_fields__[key] is Config.__dataclass_fields__[key] else None
