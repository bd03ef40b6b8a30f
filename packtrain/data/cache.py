"""Raw data is tokenized once, to a folder of memory-mapped arrays, with its splits made and its rows planned."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import inspect
import itertools
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from tqdm import tqdm

from packtrain import disk
from packtrain.console import UserError
from packtrain.data.data_files import Source
from packtrain.data.examples import Example, Outcome, TokenizationConfig, digest, tokenize_records
from packtrain.data.records import Located
from packtrain.data.rows import Row, Rows, assign_splits, plan_rows
from packtrain.data.span_encoder import unmark
from packtrain.flags.data import SHORTEST, SPLITS, DataArguments, RecordArguments

_VERSION = 1
# The code of every other module in this folder decides the cached tokens.
_NOT_CACHED = ("__init__", "batches", "packed_folder", "prompts", "sources", "token_files")
_CODE = sorted(path for path in Path(__file__).parent.glob("*.py") if path.stem not in _NOT_CACHED)
_FIELDS = ("start", "length", "supervised", "source", "split", "id", "group", "digest", "members")
_EXAMPLE = list(
    zip(_FIELDS, ["<i8", "<i4", "<i4", "<i4", "u1", "<i8", "<u8", "<u8", "<i4"], strict=True)
)
_ARRAYS = ("tokens", "examples", "rows")
# A split, a source's number and its rows; without weights, sources share rows.
Part = tuple[str, int, Rows]


def open_cached(
    sources: list[tuple[int, Source]], recipe: TokenizationConfig, root: Path
) -> tuple[list[Part], dict[str, Any]]:
    """The rows of these numbered sources, and a report. One process packs; others wait on the lock, however long."""
    folder = root / _key(sources, recipe)
    try:
        with disk.writing(root), filelock.FileLock(f"{folder}.lock"):
            report = disk.read_record(folder / "report.json", checks=dict)
            if not report or report["checks"] != _checks(folder):
                disk.delete(folder, ["report.json", *_ARRAYS])  # room for the new ones
                with disk.temporary_path(folder) as draft:
                    draft.mkdir()
                    _build(sources, recipe, draft)
                    disk.publish(draft, folder, last=["report.json"])
    except disk.WriteError as error:
        raise UserError(f"{error} --cache_dir says where.") from error
    report = json.loads((folder / "report.json").read_text())
    tokens = np.memmap(folder / "tokens", np.int32, "r").view(np.ndarray)
    table = np.memmap(folder / "examples", _entry_type(recipe), "r").view(np.ndarray)
    edges = np.memmap(folder / "rows", np.int64, "r").view(np.ndarray)
    damaged = UserError(
        f"The cached tokens in {folder} are damaged. Delete that folder, and they are made again."
    )

    def read(first: int, index: int) -> Row:
        examples = table[edges[first + index] : edges[first + index + 1]]
        spans = zip(examples["start"].tolist(), examples["length"].tolist(), strict=True)
        pieces = [tokens[start : start + length] for start, length in spans]
        if not pieces or [digest(piece) for piece in pieces] != examples["digest"].tolist():
            raise damaged
        ids, labels = unmark(np.concatenate(pieces))
        columns = {"seq_lengths": "length", "example_ids": "id", "source_ids": "source"}
        row = {"input_ids": ids, "labels": labels} | {
            k: examples[v].astype(np.int64) for k, v in columns.items()
        }
        row |= zip(recipe.args.extra_columns, examples["numbers"].T.copy(), strict=False)
        if not recipe.sign_column:
            return row
        # A group's examples share its id and its numbers. Their signed lengths follow its tokens.
        spans = zip(
            (examples["start"] + examples["length"]).tolist(),
            examples["members"].tolist(),
            strict=True,
        )
        members = np.concatenate([tokens[end : end + count] for end, count in spans]).astype(
            np.int64
        )
        if np.abs(members).sum() != len(ids):
            raise damaged
        row = {
            name: x if name in ("input_ids", "labels") else x.repeat(examples["members"])
            for name, x in row.items()
        }
        return row | {
            "seq_lengths": np.abs(members),
            recipe.sign_column: np.sign(members).astype(np.float64),
        }

    parts = []
    for split, source, first, count, *sizes in report["parts"]:
        parts.append((split, source, Rows(count, functools.partial(read, first), *sizes)))
    return parts, report


def _entry_type(recipe: TokenizationConfig) -> np.dtype:
    """One for each example or group. The numbers are --extra_columns, and then a group's tokens whose sign is plus."""
    return np.dtype(
        [
            *_EXAMPLE,
            ("numbers", "<f8", (len(recipe.args.extra_columns) + bool(recipe.sign_column),)),
        ]
    )


def _keyed_flags(args: DataArguments) -> list[str]:
    """The data's flags, and any whose field has metadata={"changes_tokens": True}."""
    own = {*inspect.get_annotations(RecordArguments), *inspect.get_annotations(DataArguments)}
    names = own - {"preprocessing_num_workers"} | _read_by_a_fork(args)
    return sorted(
        f.name
        for f in dataclasses.fields(args)
        if f.name in names or f.metadata.get("changes_tokens")
    )


def _code() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in _CODE]


def _key(sources: list[tuple[int, Source]], recipe: TokenizationConfig) -> str:
    args, tokenizer = recipe.args, recipe.encoder.tokenizer
    options = {name: getattr(args, name) for name in _keyed_flags(args)}
    options |= {"data_weights": bool(args.data_weights), "max_seq_length": None}
    options |= {"split_seed": args.split and args.seed_of_split}
    state = (
        recipe.encoder.plain.to_str()
        if recipe.encoder.plain
        else sorted(tokenizer.get_vocab().items())
    )
    # The code is part of the key, so that a fork's edit to a reader or template takes effect.
    parts = [_VERSION, _code(), options, recipe.identity(), recipe.template.identity()]
    parts += [state, recipe.encoder.start, sorted(tokenizer.special_tokens_map.items())]
    parts += [(number, list(source.splits), source.identity()) for number, source in sources]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _checks(folder: Path) -> dict[str, str]:
    """A large array is only sampled, so rows are checked as they are read, too."""
    return {name: disk.fingerprint(folder / name) for name in _ARRAYS if (folder / name).is_file()}


def _build(sources: list[tuple[int, Source]], recipe: TokenizationConfig, folder: Path) -> None:
    with (folder / "tokens").open("wb") as tokens, (folder / "examples").open("wb") as entries:
        report = _tokenize(sources, recipe, tokens, entries)
    table = _select(
        np.fromfile(folder / "examples", _entry_type(recipe)), recipe.args, report["notes"]
    )
    for split, share in zip(SPLITS, recipe.args.shares(), strict=True):
        wanted = (
            split == "train" and any(split in source.splits for _, source in sources)
        ) or not len(table)
        if (wanted and share) and not (
            (table["split"] == SPLITS.index(split)) & (table["supervised"] > 0)
        ).any():
            why = "; ".join(
                f"{note} ({count:,}, first: {where})"
                for note, (count, where) in report["notes"].items()
            )
            names = ", ".join(source.name for _, source in sources)
            raise UserError(
                f"{names}: no supervised token to train on. {why or 'There are no records'}."
            )

    # Validation and test rows, and without weights the training rows too, are packed across sources.
    kept_apart = (table["split"] == 0) & bool(recipe.args.data_weights)
    keys = table["split"].astype(np.int64) << 32 | np.where(kept_apart, table["source"], 0)
    edges, report["parts"] = [np.zeros(1, dtype=np.int64)], []
    with (folder / "examples").open("wb") as entries:
        for key in np.unique(keys).tolist():
            part = table[keys == key]
            rows = plan_rows(part["length"], recipe.max_seq_length)
            part, ends = part[np.argsort(rows, kind="stable")], np.cumsum(np.bincount(rows))
            content = b"".join(
                column.tobytes() for column in (ends, part["digest"], part["id"], part["source"])
            )
            content += " ".join(recipe.args.extra_columns).encode() + part["numbers"].tobytes()
            totals = (part["members"].clip(1), part["length"], part["supervised"])
            sizes = [
                len(ends),
                *(int(column.sum()) for column in totals),
                hashlib.sha256(content).hexdigest(),
            ]
            report["parts"].append(
                (SPLITS[key >> 32], key & 0xFFFFFFFF, sum(map(len, edges)) - 1, *sizes)
            )
            edges.append(ends + edges[-1][-1])
            part.tofile(entries)
    np.concatenate(edges).tofile(folder / "rows")
    (folder / "report.json").write_text(
        json.dumps(report | {"format_version": _VERSION, "checks": _checks(folder)})
    )


def _count(notes: dict[str, Any], note: str, where: str, count: int = 1) -> None:
    if count:
        notes.setdefault(note, [0, where])[0] += count


def _tokenize(
    sources: list[tuple[int, Source]],
    recipe: TokenizationConfig,
    tokens: IO[bytes],
    entries: IO[bytes],
) -> dict[str, Any]:
    """Write every example's tokens and entry, in the order of the input."""
    args, entry, written, kinds = recipe.args, _entry_type(recipe), 0, set()
    notes: dict[str, Any] = {}
    columns: dict[str, dict[str, None]] = {source.name: {} for _, source in sources}
    # Dropped examples keep their numbers, so that an id leads back to its record.
    ids = itertools.count()
    jobs = [(number, source, split) for number, source in sources for split in source.splits]
    for number, source, split in jobs:
        left, shortest = args.max_samples(split) or np.inf, getattr(args, SHORTEST[split])
        # To be the same at any limit it needs all examples; a stream has no end.
        if split == "train" and args.split:
            left = left / (args.shares()[0] or 1) if args.streaming else np.inf
        bar = tqdm(
            desc=f"tokenizing {source.name}", unit=" records", delay=2, leave=False, disable=None
        )
        with bar, contextlib.closing(_outcomes(source.splits[split](), recipe)) as outcomes:
            for outcome in _split_texts(outcomes, recipe.max_seq_length):
                bar.update()
                if outcome.error and not args.skip_bad_records:
                    raise UserError(
                        f"{outcome.where}: {outcome.error}. (--skip_bad_records skips such records.)"
                    )
                if outcome.error:
                    _count(notes, "skipped as bad", f"{outcome.where}: {outcome.error}")
                    next(ids)
                    continue
                # The notes name the others.
                columns[source.name][outcome.columns.partition(" (not ")[0]] = None
                for note in sorted(outcome.notes):
                    _count(notes, note, outcome.where, outcome.counts[note] or 1)
                for example, example_id in zip(outcome.examples, ids, strict=False):
                    if length := len(example.tokens):
                        content, supervised = (
                            example.tokens.tobytes(),
                            np.count_nonzero(example.tokens >= 0),
                        )
                        place = written, length, supervised, number, SPLITS.index(split), example_id
                        digests = example.group or digest(content), digest(content)
                        numbers = [
                            *outcome.numbers.values(),
                            *[example.chosen_length] * bool(recipe.sign_column),
                        ]
                        entries.write(
                            np.array(
                                (*place, *digests, len(example.members), numbers), entry
                            ).tobytes()
                        )
                        tokens.write(content + np.array(example.members, np.int32).tobytes())
                        kinds.add(example.kind)
                        written, left = (
                            written + length + len(example.members),
                            left - (length >= shortest),
                        )
                if left <= 0:
                    break
    return {
        "notes": notes,
        "columns": {name: [*found] for name, found in columns.items()},
        "kinds": [*kinds],
    }


def _split_texts(outcomes: Iterator[Outcome], size: int) -> Iterator[Outcome]:
    """Cut plain text into examples that fit a row. Every token is kept."""
    rest = np.empty(0, dtype=np.int32)  # of a document that goes on in the next record
    for outcome in outcomes:
        whole, outcome.examples = outcome.examples, []
        for example in whole:
            if example.kind != "text":
                outcome.examples.append(example)
                continue
            text = np.concatenate([rest, example.tokens])
            pieces = [text[at : at + size] for at in range(0, len(text), size)] or [text]
            rest = pieces.pop() if example.continues else text[:0]
            if len(text) < 2 and not example.continues:
                outcome.count("dropped: empty")
                pieces = [text[:0]]
            outcome.examples += [Example(piece, "text") for piece in pieces]
        yield outcome


_recipe: TokenizationConfig  # of a worker process


def _start_worker(recipe: TokenizationConfig) -> None:
    def die_with_parent() -> None:  # or it would keep the parent's lock for ever
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    global _recipe
    _recipe, os.environ["TOKENIZERS_PARALLELISM"] = recipe, "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()


def _work(records: list[Located]) -> list[Outcome]:
    return tokenize_records(records, _recipe)


def _batches(records: Iterator[Located]) -> Iterator[list[Located]]:
    batch, size = [], 0
    for where, record in records:
        batch.append((where, record))
        size += (
            sum(len(v) for v in record.values() if isinstance(v, str | list))
            if isinstance(record, dict)
            else 0
        )
        if len(batch) == 256 or size > 1 << 19:
            yield batch
            batch, size = [], 0
    yield batch


def _outcomes(
    records: Iterator[Located], recipe: TokenizationConfig
) -> Generator[Outcome, None, None]:
    """In order, reading only a few batches ahead, so that memory doesn't follow the size of the data."""
    # Elsewhere a worker can't be forked, and would take seconds to import torch.
    linux = sys.platform == "linux"
    workers = recipe.args.preprocessing_num_workers or (
        min(len(os.sched_getaffinity(0)), 16) if linux else 1
    )
    batches = _batches(records)
    # Small data never starts a worker.
    for batch in itertools.islice(batches, 2 if workers > 1 else None):
        yield from tokenize_records(batch, recipe)
    pending: collections.deque[Future[list[Outcome]]] = collections.deque()
    if (third := next(batches, None)) is None:
        return
    context = multiprocessing.get_context("fork" if linux else None)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (recipe,))
    try:
        for batch in itertools.chain([third], batches):
            pending.append(pool.submit(_work, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    except (BrokenExecutor, OSError) as error:  # the readers' own errors are UserErrors by now
        fate = "could not start" if isinstance(error, OSError) else "was killed"
        raise UserError(
            f"A worker {fate}, likely for memory. Lower --preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _select(table: np.ndarray, args: DataArguments, notes: dict[str, Any]) -> np.ndarray:
    """Apply --split, the minimum lengths and the limits, source by source."""
    keep, numbers = np.ones(len(table), dtype=bool), np.unique(table["source"])
    if args.split and len(pool := np.flatnonzero(table["split"] == 0)):
        for mine in (
            pool[table["source"][pool] == number] for number in np.unique(table["source"][pool])
        ):
            table["split"][mine] = assign_splits(
                table["group"][mine], args.shares(), args.seed_of_split
            )
        _, first, group = np.unique(table["group"][pool], return_index=True, return_inverse=True)
        # A prompt goes where its first source put it.
        table["split"][pool] = table["split"][pool[first[group]]]
    for number, split in itertools.product(numbers, SPLITS):
        here = (table["source"] == number) & (table["split"] == SPLITS.index(split))
        shortest = getattr(args, SHORTEST[split])
        short = here & (table["length"] < shortest)
        _count(
            notes, f"dropped: shorter than --{SHORTEST[split]} {shortest}", split, int(short.sum())
        )
        keep[short] = False
        keep[np.flatnonzero(here & ~short)[args.max_samples(split) or len(table) :]] = False
    return table[keep]


def _read_by_a_fork(args: DataArguments) -> set[str]:
    """Its flags that an edited reader names; or all of them, if its script has put code of its own into a reader."""
    own = {field.name for field in dataclasses.fields(args)} - {
        *inspect.signature(DataArguments).parameters
    }
    names = ["sources", *(path.stem for path in _CODE)]
    modules = [importlib.import_module(f"packtrain.data.{name}") for name in names]
    parts = [part for module in modules for part in vars(module).values()]
    parts += [member for part in parts if isinstance(part, type) for member in vars(part).values()]
    if any(
        callable(part) and getattr(part, "__module__", None) == type(args).__module__
        for part in parts
    ):
        return own
    return own & {*re.findall(r"""args(?:\.|, ["'])(\w+)""", "".join(_code()))}
