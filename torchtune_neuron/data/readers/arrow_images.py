"""Takes the images of a `datasets` table as they are stored, so that a broken one spoils only its own row."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtune_neuron.images.source import MAX_BYTES


def image_columns(table: Any) -> list[str]:
    import datasets

    return [name for name, feature in (table.features or {}).items() if any(features_of_kind(feature, datasets.Image))]


def with_encoded_images(table: Any) -> Any:
    """Returns a view of the table in which each image is an object with `bytes` or a `path`."""
    import datasets

    if not image_columns(table):
        return table
    view = table.with_format(None)
    for feature in features_of_kind(view.info.features, datasets.Image):
        feature.decode = False
    return view


def with_hub_files_read(cell: Any) -> Any:
    """Adds the bytes to each image whose path is a file of a Hub repository, or a download of one."""
    if isinstance(cell, list):
        return list(map(with_hub_files_read, cell))
    if not isinstance(cell, dict):
        return cell
    if cell.keys() != {"bytes", "path"}:
        return {key: with_hub_files_read(value) for key, value in cell.items()}
    if cell["bytes"] or not _is_from_the_hub(cell["path"] or ""):
        return cell
    from datasets.utils.file_utils import xopen

    try:
        with xopen(cell["path"], "rb") as file:
            return cell | {"bytes": file.read(MAX_BYTES + 1)}
    except FileNotFoundError:
        return cell


def _is_from_the_hub(path: str) -> bool:
    import datasets
    import huggingface_hub.constants

    *archives, file = path.split("::")
    caches = (huggingface_hub.constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE)
    is_download = os.path.isabs(file) and any(Path(os.path.normpath(file)).is_relative_to(cache) for cache in caches)
    return all(name.startswith("zip://") for name in archives) and (is_download or file.startswith("hf://datasets/"))


def features_of_kind(feature: Any, kind: type) -> Iterator[Any]:
    """Yields the features of one class, at any depth."""
    if isinstance(feature, kind):
        yield feature
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from features_of_kind(inner, kind)
    elif hasattr(feature, "feature"):  # a list
        yield from features_of_kind(feature.feature, kind)
