"""Names the classes of a table with images, as a folder for each label does. `datasets` stores their numbers."""

from typing import Any

from torchtune_neuron.data.readers.arrow_images import features_of_kind


def class_columns(features: Any) -> dict[str, Any]:
    """Returns the features of the columns that contain a `ClassLabel`, if the table has images."""
    import datasets

    if not any(features_of_kind(features, datasets.Image)):
        return {}
    return {name: feature for name, feature in features.items() if any(features_of_kind(feature, datasets.ClassLabel))}


def class_columns_of_parquet(schema: Any) -> dict[str, Any]:
    """Does the same for the Arrow schema of a file that `datasets` wrote. Raises `ValueError` if it is malformed."""
    described = (schema.metadata or {}).get(b"huggingface", b"")
    if not (b'"ClassLabel"' in described and b'"Image"' in described):  # `datasets` is slow to import
        return {}
    import datasets

    try:
        return class_columns(datasets.Features.from_arrow_schema(schema))
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(error) from None


def with_class_names(value: Any, feature: Any) -> Any:
    """Names the classes in a row, given its `class_columns`, or in a cell. An unlabelled one, -1, becomes None."""
    if hasattr(feature, "feature"):  # a list
        return with_class_names(value, feature.feature)
    if isinstance(value, list):
        return [with_class_names(item, feature[0] if isinstance(feature, list) else feature) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return value | {key: with_class_names(value[key], feature[key]) for key in feature if key in value}
    if isinstance(value, int) and (names := getattr(feature, "names", None)):
        return names[value] if 0 <= value < len(names) else None
    return value
