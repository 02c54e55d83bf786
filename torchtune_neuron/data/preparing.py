"""Turns the config's datasets into training and validation samples."""

from dataclasses import replace
from functools import partial

from torchtune_neuron.config.row_kinds import ROW_KINDS, Rows
from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.data.dataset import Data, Dataset, Part, is_streamed
from torchtune_neuron.data.options import encoder_for, max_lost_share_of, sections_of
from torchtune_neuron.data.shared_defaults import shared_defaults
from torchtune_neuron.data.token_cache import tokenized_part
from torchtune_neuron.data.validation import (
    announce_overlap_of_stream,
    announce_shared_images,
    hold_out,
    read_as_training,
    without_validation,
)
from torchtune_neuron.tokenizers import ChatFormat


def prepare_data(
    config: Config,
    chat_format: ChatFormat,
    max_seq_len: int,
    rows: Rows,
    *,
    to_score: bool = False,
    hides_context: bool = False,
) -> Data:
    """Tokenizes the config's datasets, or finds them in the cache.

    With `to_score`, `dataset` is treated as held-out data too, so its test split is read. With `hides_context`, a
    `context` column is kept out of the prompt as in GRPO, whatever the kind of rows.
    """
    kind = replace(ROW_KINDS[rows], hides_context=True) if hides_context else ROW_KINDS[rows]

    def part_of(section: DatasetSection, name: str, chat_format: ChatFormat, is_held_out: bool) -> Part:
        encoder = encoder_for(section, name, config, chat_format, max_seq_len, kind)
        part = tokenized_part(section, name, encoder, chat_format, is_held_out=is_held_out, to_score=to_score)
        shown = f"{section.source}, at its start" if section.streaming else str(section.source)
        part.store.report.refuse_if_too_few(shown, max_lost_share_of(section, config), held_out=is_held_out)
        part.store.report.announce(shown)
        return part

    train = [part_of(section, name, chat_format, to_score) for section, name in sections_of(config, "dataset")]
    chat_format, replaces_system_prompt = shared_defaults(chat_format, as_list(config.dataset), train)
    held_out: list[Part] = []
    if not isinstance(config.dataset_val, float):
        for section, name in sections_of(config, "dataset_val"):
            if replaces_system_prompt and section.system_prompt is None:
                section = replace(section, system_prompt=chat_format.system_prompt or "")
            read = partial(part_of, name=name, chat_format=chat_format, is_held_out=True)
            held_out.append(read_as_training(section, config, read))
    revisions = {
        name: part.revision
        for key, parts in (("dataset", train), ("dataset_val", held_out))
        for (_, name), part in zip(sections_of(config, key), parts, strict=False)
    }
    if isinstance(config.dataset_val, float):
        train, held_out = hold_out(train, config.dataset_val, config.seed)
    validation = Dataset(held_out, kind) if held_out else None
    if validation and is_streamed(config):
        announce_overlap_of_stream(train, validation)
    elif validation:
        train = without_validation(train, validation)
    if validation and validation.has_images and not isinstance(config.dataset_val, float):
        announce_shared_images(train, validation)
    return Data(Dataset(train, kind), validation, revisions, chat_format, replaces_system_prompt)
