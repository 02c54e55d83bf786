"""The typed config: its keys, and how it is loaded from files and overrides."""

from torchtune_neuron.config.loading import load_config
from torchtune_neuron.config.method_configs import DistillConfig, DPOConfig, GRPOConfig, KTOConfig, RewardModelConfig
from torchtune_neuron.config.schema import Config, DistributedConfig, XLAConfig

__all__ = [
    "Config",
    "DPOConfig",
    "DistillConfig",
    "DistributedConfig",
    "GRPOConfig",
    "KTOConfig",
    "RewardModelConfig",
    "XLAConfig",
    "load_config",
]
