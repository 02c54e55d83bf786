"""Translates torchtune's dataset builders to our dataset sections, and runs a user's own torchtune dataset."""

from collections.abc import Iterator
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY, import_announced
from torchtune_neuron.config.roles import USERS_DATASET
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.config.torchtune.names import refuse
from torchtune_neuron.config.torchtune.sections import Keys, Values, split
from torchtune_neuron.utils.errors import UserError

FILE_FORMATS = ("json", "csv", "text", "parquet")
_ALPACA = {"prompt_style": "alpaca", "train_on": "all"}
_BUILDERS: dict[str, Values] = {
    "alpaca": {"source": "tatsu-lab/alpaca", **_ALPACA},
    "alpaca_cleaned": {"source": "yahma/alpaca-cleaned", **_ALPACA},
    "stack_exchange_paired": {"source": "lvwerra/stack-exchange-paired", "load_options": {"data_dir": "data/rl"}},
    "hh_rlhf_helpful": {"source": "RLHFlow/HH-RLHF-Helpful-standard"},
    "grammar": {"source": "liweili/c4_200m"},
    "samsum": {"source": "Samsung/samsum", "columns": {"prompt": "dialogue", "completion": "summary"}},
    "slimorca": {"source": "Open-Orca/SlimOrca-Dedup"},
    "wikitext": {
        "source": "EleutherAI/wikitext_document_level",
        "name": "wikitext-103-v1",
        "columns": {"text": "page"},
    },
    "cnn_dailymail_articles": {"source": "ccdv/cnn_dailymail", "name": "3.0.0", "columns": {"text": "article"}},
    **{name: {} for name in ("instruct", "chat", "preference", "text_completion")},
}
_IGNORE = -100


def is_packed(theirs: Values) -> bool:
    return any(isinstance(section, dict) and section.get("packed") for section in as_list(theirs.get("dataset")))


def translated(theirs: Values) -> Keys:
    length = (theirs.get("tokenizer") or {}).get("max_seq_len")
    for key in ("dataset", "dataset_val"):
        found = [ours for section in as_list(theirs.get(key)) for ours in _sections(section, key, length)]
        if len(found) == 1 and "source" not in found[0]:  # overrides of a config that names the source
            yield from ((f"{key}.{name}", value) for name, value in found[0].items())
        elif found:
            yield key, found if len(found) > 1 else found[0]


def _sections(section: Any, key: str, max_seq_len: int | None) -> list[Values]:
    component, given = split(section, key)
    name = component.rpartition(".")[2].removesuffix("_dataset")
    if component and not component.startswith("torchtune."):
        own = {"builder": component, "arguments": given, "max_seq_len": max_seq_len}
        return [{"source": {COMPONENT_KEY: USERS_DATASET, **own}}]
    if component and name not in _BUILDERS:
        refuse(f"the dataset {component}")
    if given.pop("filter_fn", None) or given.pop("add_eos", True) is False:
        refuse(f"{key}.filter_fn or add_eos=False. Prepare the rows beforehand")
    ours = dict(_BUILDERS.get(name, {}))
    ours |= {option: given.pop(option) for option in ("source", "split", "name", "revision") if option in given}
    if "train_on_input" in given:
        ours["train_on"] = "all" if given.pop("train_on_input") else "assistant"
    if (prompt := given.pop("new_system_prompt", None)) is not None:
        ours["system_prompt"] = prompt
    columns = dict(given.pop("column_map", None) or {})
    if "input" in columns:
        columns["context" if name.startswith("alpaca") else "prompt"] = columns.pop("input")
    for option, role in (("conversation_column", "messages"), ("column", "text")):
        if option in given:
            columns[role] = given.pop(option)
    if columns:
        ours["columns"] = columns
    for needless in ("packed", "conversation_style", "split_across_pack"):
        given.pop(needless, None)
    if ours.get("source") not in FILE_FORMATS:
        if given:
            ours["load_options"] = ours.get("load_options", {}) | given
        return [ours]
    files = given.pop("data_files", None) or given.pop("data_dir", None)
    if not files or given:
        raise UserError(
            f"{key}: local files need data_files or data_dir, and take no other argument of load_dataset. "
            f"Other arguments given: {', '.join(given) or 'none'}."
        )
    if isinstance(files, dict):
        name, bracket, bounds = ours.get("split", "train").partition("[")
        files, ours["split"] = files.get(name), f"train{bracket}{bounds}"
    return [ours | {"source": file} for file in as_list(files)]


class _TheirTokenizer:
    """The part of torchtune's tokenizer interface that does not need its message classes."""

    def __init__(self, tokenizer: Any, max_seq_len: int | None) -> None:
        self._tokenizer, self.max_seq_len, self.vocab_size = tokenizer, max_seq_len, tokenizer.vocab_size
        self.bos_id, self.eos_id = tokenizer.named_id("bos_token"), tokenizer.named_id("eos_token")
        self.pad_id = tokenizer.named_id("pad_token") or 0
        self.special_tokens, self.decode = tokenizer.whole_tokens, tokenizer.decode

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids = [self.bos_id if add_bos else None, *self._tokenizer.encode(text), self.eos_id if add_eos else None]
        return [token for token in ids if token is not None]


def users_dataset(tokenizer: Any, builder: str, arguments: Values, max_seq_len: int | None = None) -> Iterator[Values]:
    """Yields the rows of a user's torchtune dataset, with `labels` aligned to `input_ids`.

    torchtune 0.7 shifts the labels in the dataset, and 0.6 shifts them in the recipe, so the shift is detected.
    """
    build = import_announced(builder, "dataset.builder")
    dataset = build(_TheirTokenizer(tokenizer, max_seq_len), **arguments)
    is_shifted = False
    rows = (dataset[index] for index in range(len(dataset))) if hasattr(dataset, "__len__") else dataset
    for row in rows:
        tokens, labels = ([int(value) for value in row[key]] for key in ("tokens", "labels"))
        readings = {False: labels, True: [_IGNORE, *labels[:-1]]}
        fits = [
            shifted
            for shifted, aligned in readings.items()
            if all(label in (_IGNORE, token) for label, token in zip(aligned, tokens, strict=False))
        ]
        if len(fits) == 1:  # repeated tokens fit both ways, and then the previous row decides
            is_shifted = fits[0]
        yield {"input_ids": tokens, "labels": readings[is_shifted]}
