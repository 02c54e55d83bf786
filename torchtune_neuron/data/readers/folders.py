"""Chooses a folder's data files. Files that are clearly not wanted are left out, and doubtful ones are an error."""

import glob
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torchtune_neuron.data.readers.image_files import is_image_name
from torchtune_neuron.data.readers.rows import MAX_ROW_CHARACTERS
from torchtune_neuron.data.readers.splits import TEST, TRAINING, VALIDATION, HeldOut
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

FORMATS = {
    ".jsonl": "json", ".json": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text",
    ".text": "text", ".md": "text", ".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx",
}  # fmt: skip
OFFICE_LOCK = "~$"  # the prefix of the lock file that Excel creates for an open workbook
_UNREADABLE_DATA = re.compile(r".*\.(xls|xlsb|ods|numbers|arrow|feather|(jsonl?|[ct]sv|txt)\.(zstd?|bz2|xz|zip))", re.I)
_SUFFIXES = re.compile(r"\.\w+(\.(gz|zstd?|bz2|xz|zip))?$", re.I)
# README.md, LICENSE-MIT.txt and readme.zh.md, but not license_questions.txt.
_NEVER_DATA = re.compile(
    r"((README|LICEN[CS]E).*|(?i:readme|licen[cs]e)(\.\w+)?)\.(?i:md|txt|text)|dataset_infos?\.json"
)
# A text file with such a name is a note if the folder has tables or a named training split. Among other documents it is
# data.
_NOTE = re.compile(
    r"notes?|todo|about|info|description|change(s|log)|citation|authors|contributing|notice|copying|requirements"
    r"|data ?sheet|(dataset|data) card|read ?me"
)
# A JSON file with such a name describes the data, if it contains a single object.
_METADATA = re.compile(
    r"(.*[._ -])?(meta|meta[_-]?data|manifest|config|schema|stats|statistics|summary|info|data_?package|croissant"
    r"|labels|label2id|id2label|label_?map)\.json",
    re.I,
)
_SPLIT_WORDS = (*TRAINING, *VALIDATION, *TEST)
_JOINED = re.compile(rf"\b({'|'.join(_SPLIT_WORDS)})(?:set|data|split)\b")
_FILLERS = {"set", "data", "dataset", "split", "part", "shard", "chunk", "of", "v", "k", "final"}


class _Name(NamedTuple):
    """The split that a file's path indicates."""

    split: str | None = None  # the word in the path, such as "dev"
    is_certain: bool = False  # true for test.jsonl, and false for the ambiguous blood_test.jsonl


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def visible_files(folder: Path) -> list[Path]:
    """Returns the files below a folder, relative to it, without those that a system or a program keeps for itself."""
    files = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return [file for file in files if not any(part.startswith((".", OFFICE_LOCK)) for part in file.parts)]


def has_only_images(folder: Path) -> bool:
    """Whether a folder has images and no file of rows."""
    files = visible_files(folder)
    tables = [file for file in files if _may_be_data(file) and not _is_metadata(folder / file)]
    return any(is_image_name(file.name) for file in files) and not tables


def files_of_split(folder: Path, split: str, held_out: HeldOut | None) -> list[Path]:
    """Returns the files of a split. If `split` is empty, it is the training split, or the best one for `held_out`."""
    files = visible_files(folder)
    candidates = [file for file in files if _may_be_data(file)]
    names = _names(_without_notes([file for file in candidates if not _is_metadata(folder / file)] or candidates))
    if not split and held_out and (splits := _splits(folder, names)):
        split = held_out.choose(folder, splits)
    is_for_training = not split or split in TRAINING
    chosen = _for_training(folder, names) if is_for_training else _of_named_split(folder, names, split)
    kept = _without_copies(folder, chosen)
    if held_out and split:
        log.info(f"{folder}: using split '{split}': {_listed(kept)}")
    if others := sorted(set(names).difference(chosen)):
        log.info(f"{folder}: these files are not in split '{split or 'train'}', and are left out: {_listed(others)}")
    if images := [file for file in files if is_image_name(file.name)]:
        log.info(f"{folder}: these images are read only if a row names them: {_listed(images)}")
    if others := sorted(set(files).difference(others, kept, images)):
        log.info(f"{folder}: these files are not read as data: {_listed(others)}")
    return [folder / file for file in kept]


def _may_be_data(file: Path) -> bool:
    return bool(format_of(file) or _UNREADABLE_DATA.fullmatch(file.name)) and not _NEVER_DATA.fullmatch(file.name)


def _is_metadata(path: Path) -> bool:
    if not _METADATA.fullmatch(path.name):
        return False
    try:
        return path.stat().st_size <= MAX_ROW_CHARACTERS and isinstance(json.loads(path.read_bytes()), dict)
    except (OSError, ValueError, RecursionError):
        return False


def _stem(file: Path) -> str:
    return _SUFFIXES.sub("", file.name)


def _words(name: str) -> list[str]:
    """Returns the words of a name, without numbers, a shard's hash, or filler words such as `set`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"-\d+-of-\d+.*", "", name)).lower()
    spaced = re.sub(r"\b(hold|held) out\b", r"\1out", " ".join(re.findall(r"[^\W\d_]+", name)))
    return [word for word in _JOINED.sub(r"\1", spaced).split() if word not in _FILLERS]


def _without_notes(files: list[Path]) -> list[Path]:
    def is_note(file: Path) -> bool:
        return format_of(file) == "text" and bool(_NOTE.fullmatch(" ".join(re.findall("[a-z]+", _stem(file).lower()))))

    if any(format_of(file) != "text" or _words(_stem(file)) == ["train"] for file in files):
        return [file for file in files if not is_note(file)]
    return files


def _names(files: list[Path]) -> dict[Path, _Name]:
    parts = {file: [_words(part) for part in (*file.parts[:-1], _stem(file))] for file in files}
    # Files whose names differ only in the word for a split, as gsm8k_train and gsm8k_test do, are counterparts.
    counterparts: dict[tuple[str, ...], set[str]] = defaultdict(set)
    mentions: dict[Path, list[tuple[str, tuple[str, ...]]]] = {}
    for file in files:
        words = [word for part in parts[file] for word in part]
        mentions[file] = [(word, (*words[:i], *words[i + 1 :])) for i, word in enumerate(words) if word in _SPLIT_WORDS]
        for word, rest in mentions[file]:
            counterparts[rest].add(word)
    table_names = {tuple(parts[file][-1]) for file in files if format_of(file) != "text"}
    mentions_training = any(part[-1:] == ["train"] for path_words in parts.values() for part in path_words)
    has_training = any(part == ["train"] for path_words in parts.values() for part in path_words)

    def name_of(file: Path) -> _Name:
        is_document = format_of(file) == "text"
        if file.suffix.lower() == ".md" and _stem(file).lower() in ("training", "testing", "evaluation"):
            parts[file][-1] = []  # a page about that subject
        own = parts[file][-1]
        if alone := [part[0] for part in parts[file] if len(part) == 1 and part[0] in _SPLIT_WORDS]:
            return _Name(alone[-1], True)
        if paired := [word for word, rest in mentions[file] if rest and len(counterparts[rest]) > 1]:
            return _Name(paired[-1], True)
        if len(own) > 1 and own[-1] in _SPLIT_WORDS and (*own[:-1],) in table_names:
            return _Name(own[-1], True)  # tickets_test beside tickets
        for part in filter(None, reversed(parts[file])):
            if part[0] in _SPLIT_WORDS and has_training:  # such as validation_matched
                return _Name(part[0], True)
            # In the middle of a name, or in a document's name, the word is the file's subject: blood_test_faq.
            if not is_document and (ends := [word for word in (part[-1], part[0]) if word in _SPLIT_WORDS]):
                return _Name(ends[0])
        # Next to a training file, the word may indicate a split wherever it appears in the name.
        return _Name(mentions[file][0][0]) if mentions_training and mentions[file] else _Name()

    return {file: name_of(file) for file in files}


def _splits(folder: Path, names: dict[Path, _Name]) -> list[str]:
    """Returns the splits from which to choose held-out data.

    An ambiguous file name counts only if no file is clearly named as a held-out split.
    """
    plain = {name.split for name in names.values() if name.split and name.is_certain}
    if plain.difference(TRAINING):
        return sorted(plain)
    doubtful = [file for file, name in names.items() if name.split not in (None, *TRAINING)]
    if doubtful and any(name.split is None for name in names.values()):
        raise _ambiguity_error(folder, doubtful, "may or may not be the held-out split", [])
    return sorted({name.split for name in names.values() if name.split})


def _for_training(folder: Path, names: dict[Path, _Name]) -> list[Path]:
    named = [file for file, name in names.items() if name.split in TRAINING]
    unnamed = [file for file, name in names.items() if name.split is None]
    if doubtful := [
        file for file, name in names.items() if name.split not in (None, *TRAINING) and not name.is_certain
    ]:
        raise _ambiguity_error(folder, doubtful, "may be training data, or another split", named + unnamed)
    if unnamed and any(names[file].is_certain for file in named):
        raise _ambiguity_error(folder, unnamed, f"may or may not be training data, beside {named[0]}", named)
    if names and not named + unnamed:
        raise UserError(f"{folder} has no training split, only {_listed(names)}. Name a file, or set dataset.split.")
    return sorted(named + unnamed)


def _of_named_split(folder: Path, names: dict[Path, _Name], split: str) -> list[Path]:
    synonyms = next((words for words in (VALIDATION, TEST) if split in words), ())
    for word in (split, *synonyms):
        if found := [file for file, name in names.items() if name.split == word]:
            return [file for file in found if names[file].is_certain] or found
    wanted = _words(split)
    if wanted and (found := [file for file in names if wanted in map(_words, (*file.parts[:-1], _stem(file)))]):
        return found
    raise UserError(f"{folder} has no files of split '{split}'. It contains: {_listed(names) or 'no data files'}.")


def _without_copies(folder: Path, files: list[Path]) -> list[Path]:
    """Leaves out a workbook that is next to its own export. Refuses files that may be duplicates or may not be data."""
    exports = {_stem(file).lower() for file in files if format_of(file) in ("json", "csv", "parquet")}
    files = [file for file in files if format_of(file) not in (None, "xlsx") or _stem(file).lower() not in exports]
    kinds = {file: format_of(file) for file in files}
    tables = [file for file in files if kinds[file] in ("json", "csv", "parquet")]
    books = [file for file in files if kinds[file] == "xlsx"]
    if unreadable := [file for file in files if not kinds[file]]:
        raise _ambiguity_error(
            folder, unreadable, f"may be data, but only these formats are read: {', '.join(FORMATS)}", tables + books
        )
    if (tables or books) and (documents := [file for file in files if kinds[file] == "text"]):
        raise _ambiguity_error(folder, documents, "may be notes, or text to train on", tables + books)
    if tables and books:
        raise _ambiguity_error(folder, books, f"may contain more rows, or the same ones as {tables[0]}", tables)
    first_named: dict[Path, Path] = {}
    for file in tables:
        if (first := first_named.setdefault(file.with_name(_stem(file)), file)) != file:
            raise _ambiguity_error(folder, [file], f"may contain the same rows as {first}", [first])
    return files


def _ambiguity_error(folder: Path, doubtful: list[Path], why: str, sure: list[Path]) -> UserError:
    example = (sure or doubtful)[0]
    pattern = str(folder / example)
    if len(sure) > 1:
        pattern = f"{glob.escape(str(folder / example.parent))}/*{example.name.removeprefix(_stem(example))}"
    return UserError(
        f"{folder}: {_listed(doubtful)} {why}. Move the unwanted files out, or give a file, a list or a pattern "
        f"instead of the folder. For example: {shlex.quote(pattern)}"
    )


def _listed(files: Iterable[Path]) -> str:
    names = list(map(str, files))
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
