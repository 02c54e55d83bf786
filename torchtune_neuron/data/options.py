"""Resolves the config's options for each of its datasets."""

from dataclasses import replace

from torchtune_neuron.config.row_kinds import RowKind
from torchtune_neuron.config.schema import Config, DatasetSection, as_list, vision_of
from torchtune_neuron.data.dataset import is_streamed
from torchtune_neuron.data.encoding.encoder import Encoder, EncodingOptions
from torchtune_neuron.data.encoding.episode_rows import EpisodeEncoder
from torchtune_neuron.data.encoding.method_rows import ENCODERS
from torchtune_neuron.data.shapes.row_images import RowImages
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tools.toolbox import load_toolboxes
from torchtune_neuron.utils.errors import UserError


def encoder_for(
    section: DatasetSection, name: str, config: Config, chat_format: ChatFormat, max_seq_len: int, kind: RowKind
) -> Encoder:
    """Returns the encoder for a kind of rows. `name` is the section's dotted key."""
    skip = (section.on_bad_row or config.on_bad_row) == "skip"
    options = EncodingOptions(max_seq_len, "last" if kind.is_labelled else section.train_on, skip)
    images = RowImages(section, name, refusal=chat_format.image_refusal, fetches_urls=vision_of(config).fetch_urls)
    shapes = ShapeReader(section, kind=kind, key=name, images=images)
    if kind.for_rewards and (agent := config.training_method().agent):
        tools = {choice: toolbox.schemas for choice, toolbox in load_toolboxes(agent).items()}
        options = replace(options, tools=tools, has_environment=bool(agent.environments))
        return EpisodeEncoder(format_for(section, chat_format), shapes, options)
    return ENCODERS[kind.name](format_for(section, chat_format), shapes, options)


def max_lost_share_of(section: DatasetSection, config: Config) -> float:
    return config.max_lost_share if section.max_lost_share is None else section.max_lost_share


def sections_of(config: Config, key: str) -> list[tuple[DatasetSection, str]]:
    """Returns the dataset sections under a key, each with its own dotted key."""
    sections = as_list(getattr(config, key))
    if key == "dataset" and is_streamed(config):
        sections = [replace(section, streaming=True) for section in sections]
    is_list = isinstance(getattr(config, key), list)
    return [(section, f"{key}.{index}" if is_list else key) for index, section in enumerate(sections)]


def format_for(section: DatasetSection, chat_format: ChatFormat) -> ChatFormat:
    """Returns the chat format for a section. An empty `system_prompt` also turns off the model's default one."""
    return chat_format.with_defaults(None) if section.system_prompt == "" else chat_format


def unknown_token(text: str) -> UserError:
    """Returns the error for a new token in data that is read after the embedding's size was fixed."""
    return UserError(f"The data has the token {text}, which is not in the model's vocabulary. List it in added_tokens.")
