"""The keys that dpo, distill, grpo, kto and reward_model add to the shared ones."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from torchtune_neuron.config.method import Agent, FrozenModel, Generation, Method
from torchtune_neuron.config.named_code import is_given
from torchtune_neuron.config.read_only import Lockable
from torchtune_neuron.config.schema import DatasetSection, DistributedConfig, as_list
from torchtune_neuron.config.typed import BelowOne, Count, NonNegative, Positive, Share, require_used
from torchtune_neuron.utils.errors import UserError

_MOST_COMPLETIONS = 4096
NO_DATASET = "(none)"  # as `dataset`: an environment makes up every task


@dataclass(kw_only=True)
class DPOSection(Lockable):
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    beta: Positive = 0.1
    reference: str | None = None  # None: the starting weights
    sft_weight: NonNegative = 0.0
    simpo_margin: NonNegative = 0.5
    label_smoothing: BelowOne = 0.0

    def __post_init__(self) -> None:
        if self.reference and not self.has_reference:
            raise UserError(f"dpo.loss={self.loss} uses no reference model. Remove dpo.reference.")
        require_used(self, "dpo", "loss", {"label_smoothing": ("sigmoid", "simpo"), "simpo_margin": ("simpo",)})

    @property
    def has_reference(self) -> bool:
        return self.loss in ("sigmoid", "ipo")


@dataclass(kw_only=True)
class DPOConfig(DistributedConfig):
    default_lr: ClassVar[dict[str, float]] = {"full": 1e-6, "lora": 1e-5, "scratch": 3e-4}

    dpo: DPOSection = field(default_factory=DPOSection)

    def training_method(self) -> Method:
        return replace(
            super().training_method(),
            rows="pairs with prompts" if self.dpo.loss == "orpo" else "pairs",
            allows_dropout=False,
            reference=self.dpo.reference,
            reference_forwards=int(self.dpo.has_reference),
        )


@dataclass(kw_only=True)
class DistillSection(Lockable):
    shorthand: ClassVar[str] = "teacher"

    teacher: str
    teacher_revision: str | None = None
    ratio: Share = 0.5
    temperature: Positive = 1.0
    on_policy: bool = False
    max_new_tokens: Count = 512

    def __post_init__(self) -> None:
        if self.on_policy and self.ratio != DistillSection.ratio:
            raise UserError("With distill.on_policy=true the loss is the KL term alone. Remove distill.ratio.")
        if not self.on_policy and self.max_new_tokens != DistillSection.max_new_tokens:
            raise UserError(
                "distill.max_new_tokens limits what the student samples. Add distill.on_policy=true, or remove it."
            )


@dataclass(kw_only=True)
class DistillConfig(DistributedConfig):
    distill: DistillSection

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distill.on_policy:
            _refuse_incompatible_keys(self, "on-policy distill")

    def training_method(self) -> Method:
        teacher = FrozenModel("distill.teacher", "distill.teacher_revision")
        method = replace(super().training_method(), frozen_models={"teacher": teacher})
        if not self.distill.on_policy:
            return method
        return replace(
            method,
            rows="questions",
            lr_follows_width=False,  # at supervised training's rate, a small student moves away from its teacher
            logit_copies=4,
            generation=Generation(1, self.distill.max_new_tokens),
            reference_forwards=1,  # for sampling
        )


@dataclass(kw_only=True)
class GRPOSection(Lockable):
    rewards: str | list[str] = field(default_factory=list)
    reward_weights: list[float] | None = None  # None: 1 for each reward
    group_size: Count = 8
    max_new_tokens: Count = 512
    temperature: Positive = 1.0
    top_k: Count | None = None
    top_p: Share = 1.0
    beta: NonNegative = 0.0  # the weight of the KL term
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None  # None: the same as `epsilon`
    updates_per_rollout: Count = 1
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated: bool = False

    tools: str | list[str] = field(default_factory=list)
    environment: str | dict[str, str] | None = None  # in a dict, a row's `environment` column is the key
    max_turns: Count | None = None  # None: as many as fit in `max_new_tokens`
    tool_timeout: Positive | None = 60.0  # seconds. None: no limit, and no threads
    max_result_characters: Count = 8192
    max_parallel_calls: Count = 32  # in each process
    max_reset_tokens: Count = 1024

    def __post_init__(self) -> None:
        if self.max_turns and not self.agent:
            raise UserError("grpo.max_turns needs grpo.tools or grpo.environment. Without them there is one turn.")
        if not (count := len(as_list(self.rewards))) and not self.environment:
            raise UserError("grpo.rewards is empty. Name a reward, such as [last_number] or [rewards.py:correct].")
        if self.reward_weights is not None and len(self.reward_weights) != count:
            raise UserError(f"grpo.reward_weights must have a number for each of the {count} grpo.rewards.")
        if not 2 <= self.group_size <= _MOST_COMPLETIONS:
            raise UserError(
                f"grpo.group_size must be from 2 to {_MOST_COMPLETIONS:,}, since each completion's reward is compared "
                "with the others for the same prompt."
            )

    @property
    def reward_models(self) -> tuple[str, ...]:
        forms = (name.partition(":") for name in as_list(self.rewards) if not is_given(name, "grpo.rewards"))
        return tuple(folder for kind, _, folder in forms if kind == "model" and folder)

    @property
    def agent(self) -> Agent | None:
        named = self.environment
        environments = tuple(named.items()) if isinstance(named, dict) else ((None, named),) if named else ()
        return Agent(tuple(as_list(self.tools)), environments) if self.tools or environments else None


@dataclass(kw_only=True)
class GRPOConfig(DistributedConfig):
    default_lr: ClassVar[dict[str, float]] = {"full": 1e-6, "lora": 1e-5, "scratch": 3e-4}

    dataset: DatasetSection | list[DatasetSection] = field(default_factory=lambda: DatasetSection(source=NO_DATASET))
    grpo: GRPOSection

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(section.source == NO_DATASET for section in as_list(self.dataset)):
            if not (self.grpo.environment and isinstance(self.grpo.environment, str)):
                raise UserError("dataset is missing. Only a single grpo.environment can make up its own tasks.")
            if not self.max_steps:
                raise UserError("Without a dataset, nothing says how long to train. Set max_steps.")
        _refuse_incompatible_keys(self, "grpo")

    def training_method(self) -> Method:
        return replace(
            super().training_method(),
            rows="prompts",
            allows_dropout=False,
            generation=Generation(
                self.grpo.group_size,
                self.grpo.max_new_tokens,
                self.grpo.max_reset_tokens if self.grpo.environment else 0,
            ),
            agent=self.grpo.agent,
            reward_models=self.grpo.reward_models,
            updates_per_step=self.grpo.updates_per_rollout,
            keeps_starting_weights=bool(self.grpo.beta),
            reference_forwards=2 if self.grpo.beta else 1,  # sampling counts as one, and the KL term needs another
        )


@dataclass(kw_only=True)
class KTOSection(Lockable):
    beta: Positive = 0.1
    desirable_weight: NonNegative = 1.0
    undesirable_weight: NonNegative = 1.0


@dataclass(kw_only=True)
class KTOConfig(DistributedConfig):
    default_lr: ClassVar[dict[str, float]] = {"full": 1e-6, "lora": 1e-5, "scratch": 3e-4}

    kto: KTOSection = field(default_factory=KTOSection)

    def __post_init__(self) -> None:
        super().__post_init__()
        _refuse_incompatible_keys(self, "kto")

    def training_method(self) -> Method:
        method = super().training_method()
        return replace(method, rows="labelled", allows_dropout=False, keeps_starting_weights=True, reference_forwards=3)


@dataclass(kw_only=True)
class RewardModelSection(Lockable):
    center_weight: NonNegative = 0.0  # the weight of the penalty (chosen score + rejected score) squared


@dataclass(kw_only=True)
class RewardModelConfig(DistributedConfig):
    default_lr: ClassVar[dict[str, float]] = {"full": 1e-4, "lora": 1e-3, "scratch": 3e-4}

    reward_model: RewardModelSection = field(default_factory=RewardModelSection)

    def training_method(self) -> Method:
        return replace(super().training_method(), rows="scored pairs", head="score", allows_dropout=False)


def _refuse_incompatible_keys(config: DistributedConfig, recipe: str) -> None:
    """Refuses the keys that do not work with a recipe that builds its samples during the run."""
    incompatible = {
        "packing=concat": config.packing == "concat",
        "optimizer.in_backward": config.steps_in_backward,
        "global_batch_tokens": config.training_method().generation and config.global_batch_tokens,
    }
    for key, is_set in incompatible.items():
        if is_set:
            raise UserError(
                f"{key} does not work with the {recipe} recipe, which builds each step's samples itself. Remove it."
            )
