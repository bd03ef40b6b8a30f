"""Keep the names of a ClassLabel column with its numbers, where the datasets library has them."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from packtrain.data.records import Json

ClassNames = dict[str, tuple[str, ...]]  # by column


class ClassId(int):
    """A value of a ClassLabel column. To all but a classifier's reader it is a plain number."""

    names: tuple[str, ...]


def names_in_features(features: Mapping[str, Any]) -> ClassNames:
    """The names of each column of classes, or of lists of them, from the features as JSON."""
    found = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = tuple(map(str, feature["names"]))
    return found


def names_in_metadata(metadata: Mapping[bytes, bytes] | None) -> ClassNames:
    """The same from an Arrow schema's metadata, where the datasets library writes its features."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        return names_in_features(json.loads((metadata or {})[b"huggingface"])["info"]["features"])
    return {}


def with_class_ids(rows: Iterable[dict[str, Json]], names: ClassNames) -> Iterator[dict[str, Json]]:
    """The rows, in which the numbers of these columns know their names."""
    for row in rows:
        for column in names.keys() & row.keys():
            row[column] = _named(row[column], names[column])
        yield row


def _named(value: Json, names: tuple[str, ...]) -> Json:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if type(value) is not int:
        return value
    class_id = ClassId(value)
    class_id.names = names
    return class_id
