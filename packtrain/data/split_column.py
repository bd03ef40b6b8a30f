"""Divide one stream of records into splits, by a column called `split`."""

import contextlib
import functools
import io
import itertools
from collections.abc import Collection, Iterator

from packtrain import console
from packtrain.console import UserError
from packtrain.data.glue import Reader
from packtrain.data.records import BadRecord, Json, Located, column_key
from packtrain.data.split_names import split_called
from packtrain.flags.data import SPLITS

_SCANNED = 100_000  # records, so that starting a run never reads a whole corpus


def divide(name: str, read: Reader, is_stream: bool) -> dict[str, Reader]:
    """The splits of the source `name`, whose records `read` yields.

    A source of held-out records alone was asked for as it is. Those of a split that the scan does
    not find are only left out, and a stream is not scanned.
    """
    found = (set() if is_stream else _scan(read)) or {"train"}
    if "train" not in found:
        return {"train": read}
    held_out = [split for split in SPLITS[1:] if split in found]
    if held_out:
        console.notice(
            f"{name}: its column 'split' holds out a {' and a '.join(held_out)} split. "
            "--dataset_split all holds none out."
        )
    splits = ["train", *held_out]
    return {split: functools.partial(_read_split, read, split, found) for split in splits}


def _stated_split(record: Json | BadRecord) -> str | None:
    """The split that the record's column names; "" if it names none; None without the column."""
    if isinstance(record, dict):
        for name, value in record.items():
            if column_key(name) == "split":
                return split_called(value) if isinstance(value, str) else ""
    return None


def _scan(read: Reader) -> set[str]:
    """The splits of the first records. There are none if the very first lacks the column."""
    found: set[str] = set()
    # Whatever is wrong with the file is said when it is read for its content.
    with contextlib.suppress(UserError), contextlib.redirect_stderr(io.StringIO()):
        for _, record in itertools.islice(read(), _SCANNED):
            split = _stated_split(record)
            if split is None and not found:
                break
            found.add(split or "train")
            if len(found) == len(SPLITS):
                break
    return found


def _read_split(read: Reader, wanted: str, known: Collection[str]) -> Iterator[Located]:
    """Yield the records of one split. A notice names each split that the scan did not reach."""
    named = set(known)
    for where, record in read():
        split = _stated_split(record) or "train"
        if split == wanted:
            yield where, record
        elif wanted == "train" and split not in named:
            named.add(split)
            console.notice(f"{where}: the records whose 'split' is {split} are left out.")
