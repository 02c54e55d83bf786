"""The table of weight formats, and how a config or an adapter's folder names one."""

from torchtune_neuron.config.schema import Config
from torchtune_neuron.modules.formats.nf4 import NF4
from torchtune_neuron.modules.formats.plain import Plain
from torchtune_neuron.modules.formats.weight_format import WeightFormat
from torchtune_neuron.utils.errors import UserError

FORMATS: dict[str, WeightFormat] = {
    Plain.name: Plain(),
    NF4.name: NF4(),
}
PLAIN = FORMATS[Plain.name]
_SHORTHANDS = {False: Plain.name, True: NF4.name}


def format_of(setting: bool | str, origin: str) -> WeightFormat:
    """Returns the format that a value of `quantize_base` names. `origin` says where the value was found."""
    name = _SHORTHANDS[setting] if isinstance(setting, bool) else str(setting)
    if name not in FORMATS:
        choices = ", ".join(("true", "false", *FORMATS))
        raise UserError(f"{origin} is '{name}', which is not a known weight format. Choose from: {choices}.")
    return FORMATS[name]


def setting_of(weight_format: WeightFormat) -> bool | str:
    """Returns the value of `quantize_base` that names a format."""
    return next((flag for flag, name in _SHORTHANDS.items() if name == weight_format.name), weight_format.name)


def configured_format(config: Config) -> WeightFormat:
    """Returns the format in which a run stores the weights of its blocks' linear layers."""
    return format_of(config.lora.quantize_base, "lora.quantize_base") if config.lora else PLAIN
