"""Raw data is tokenized once, to a folder of memory-mapped arrays, with its splits made and its rows planned."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import multiprocessing
import os
import signal
import struct
import sys
import threading
import zlib
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from tqdm import tqdm

import disk
from cli import UserError, sibling
from data_arguments import PREFERENCE, SPLITS, DataArguments
from inputs import Source
from packing import Row, Rows, assign_splits, plan_rows
from records import Located
from tokenize_records import Example, Outcome, Recipe, digest, tokenize_records
from tokenizing import unmark

__all__ = ["Part", "open_cached"]

_VERSION = 1
_CODE = (
    "records", "inputs", "shapes", "templates", "tokenizing", "tokenize_records", "packing", "cache",
    "record_fields", "chat_formats",
)  # fmt: skip
_FIELDS = ("start", "length", "supervised", "source", "split", "id", "group", "digest")
_EXAMPLE = list(zip(_FIELDS, ["<i8", "<i4", "<i4", "<i4", "u1", "<i8", "<u8", "<u8"], strict=True))
_ARRAYS = ("tokens", "examples", "rows")
# Flags that change no token: those that these modules declare, and the scripts' own. Any other is in the key.
_FLAG_MODULES = ("arguments", "diffusion_arguments")
_SCRIPT_FLAGS = {
    "output_dir", "overwrite_output_dir", "show", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs",
    "warmup_steps", "optim", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm",
    "block_diag_attn", "share_prefixes", "tensor_parallel", "pipeline_parallel", "timestep_embed_lr",
    "log_generated_texts", "num_inference_diffusion_steps", "compute_eval_loss_with_simplex",
    "loss_type", "beta", "sft_weight", "simpo_gamma", "ref_model",
    "eval_draws", "preference",  # the last is keyed for any script
}  # fmt: skip
Part = tuple[str, int, Rows]  # a split, a source's number and its rows; without weights, sources share rows


def open_cached(sources: list[tuple[int, Source]], recipe: Recipe, root: Path) -> tuple[list[Part], dict[str, Any]]:
    """The rows of these numbered sources, and a report. One process packs; others wait on the lock, however long."""
    folder = root / _key(sources, recipe)
    try:
        with disk.writing(root), filelock.FileLock(f"{folder}.lock"):
            if not _is_whole(folder):
                disk.delete(folder, ["report.json", *_ARRAYS])  # room for the new ones
                with disk.aside(folder) as draft:
                    draft.mkdir()
                    _build(sources, recipe, draft)
                    disk.publish(draft, folder, last=["report.json"])
    except disk.WriteError as error:
        raise UserError(f"{error} --cache_dir says where.") from error
    report = json.loads((folder / "report.json").read_text())
    tokens = np.memmap(folder / "tokens", np.int32, "r").view(np.ndarray)
    table = np.memmap(folder / "examples", _entry_type(recipe), "r").view(np.ndarray)
    edges = np.memmap(folder / "rows", np.int64, "r").view(np.ndarray)

    def read(first: int, index: int) -> Row:
        examples = table[edges[first + index] : edges[first + index + 1]]
        spans = zip(examples["start"].tolist(), examples["length"].tolist(), strict=True)
        pieces = [tokens[start : start + length] for start, length in spans]
        if not pieces or [digest(piece) for piece in pieces] != examples["digest"].tolist():
            raise UserError(f"The cached tokens in {folder} are damaged. Delete that folder, and they are made again.")
        ids, labels = unmark(np.concatenate(pieces))
        columns = {"seq_lengths": "length", "example_ids": "id", "source_ids": "source"}
        row = {"input_ids": ids, "labels": labels} | {k: examples[v].astype(np.int64) for k, v in columns.items()}
        row |= zip(recipe.args.extra_columns, examples["numbers"].T.copy(), strict=False)
        return _with_sides(row, examples["numbers"][:, -1]) if recipe.args.preference else row

    parts = []
    for split, source, first, sizes in report["parts"]:
        parts.append((split, source, Rows(read=functools.partial(read, first), **sizes)))
    return parts, report


def _entry_type(recipe: Recipe) -> np.dtype:
    """The numbers are --extra_columns, and then in preference data the length of the chosen side."""
    return np.dtype([*_EXAMPLE, ("numbers", "<f8", (len(recipe.args.extra_columns) + recipe.args.preference,))])


def _with_sides(row: Row, chosen_lengths: np.ndarray) -> Row:
    """Each pair becomes two examples with the same id, the chosen one first. A lone side stays one."""
    lengths = np.stack([chosen_lengths, row["seq_lengths"] - chosen_lengths], 1).astype(np.int64)
    entries, sides = np.nonzero(lengths)
    row = {name: values if name in ("input_ids", "labels") else values[entries] for name, values in row.items()}
    return row | {"seq_lengths": lengths[entries, sides], PREFERENCE: 1.0 - 2 * sides}


def _keyed_flags(args: DataArguments) -> list[str]:
    """The data's flags, and those that a fork has added: nothing says that its reader doesn't use them."""
    shared = [cls for cls in type(args).__mro__ if cls.__module__.rpartition(".")[2] in _FLAG_MODULES]
    unrelated = _SCRIPT_FLAGS | {name for cls in shared for name in inspect.get_annotations(cls)}
    unrelated |= {"preprocessing_num_workers"}
    return sorted(field.name for field in dataclasses.fields(args) if field.name not in unrelated)


def _key(sources: list[tuple[int, Source]], recipe: Recipe) -> str:
    args, tokenizer = recipe.args, recipe.encoder.tokenizer
    options = {name: getattr(args, name) for name in _keyed_flags(args)}
    options |= {"data_weights": bool(args.data_weights), "max_seq_length": None}
    options |= {"split_seed": args.split and args.seed_of_split}
    options |= {"preference": (args.preference, args.needs_pairs)}
    state = recipe.encoder.plain.to_str() if recipe.encoder.plain else sorted(tokenizer.get_vocab().items())
    # The code is part of the key, so that a fork's edit to a reader or template takes effect.
    code = [Path(sibling(name).__file__ or "").read_bytes() for name in _CODE]
    parts = [_VERSION, code, options, recipe.max_seq_length, recipe.vocab_size, recipe.template.identity()]
    parts += [state, recipe.encoder.start, sorted(tokenizer.special_tokens_map.items())]
    parts += [(number, list(source.splits), source.identity()) for number, source in sources]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "report.json").read_text())["checks"] == _checks(folder)
    except (OSError, ValueError, KeyError):
        return False


def _checks(folder: Path) -> dict[str, list[int]]:
    """Each array's size, and a checksum of all of it or, past 16 MiB, of 64 samples. Rows are checked as read, too."""
    checks, block = {}, 1 << 18
    for name in _ARRAYS:
        size, checksum = (folder / name).stat().st_size, 0
        with (folder / name).open("rb") as file:
            for start in range(0, size, max(block, size // 64)):
                file.seek(start)
                checksum = zlib.crc32(file.read(block), checksum)
        checks[name] = [size, checksum]
    return checks


def _build(sources: list[tuple[int, Source]], recipe: Recipe, folder: Path) -> None:
    with (folder / "tokens").open("wb") as tokens, (folder / "examples").open("wb") as entries:
        report = _tokenize(sources, recipe, tokens, entries)
    table = _select(np.fromfile(folder / "examples", _entry_type(recipe)), recipe.args, report["notes"])
    for split, share in zip(SPLITS, recipe.args.shares(), strict=True):
        wanted = (split == "train" and any(split in source.splits for _, source in sources)) or not len(table)
        if (wanted and share) and not ((table["split"] == SPLITS.index(split)) & (table["supervised"] > 0)).any():
            why = "; ".join(f"{note} ({count:,}, first: {where})" for note, (count, where) in report["notes"].items())
            names = ", ".join(source.name for _, source in sources)
            raise UserError(f"{names}: no supervised token to train on. {why or 'There are no records'}.")

    # Validation and test rows, and without weights the training rows too, are packed across sources.
    kept_apart = (table["split"] == 0) & bool(recipe.args.data_weights)
    keys = table["split"].astype(np.int64) << 32 | np.where(kept_apart, table["source"], 0)
    edges, report["parts"] = [np.zeros(1, dtype=np.int64)], []
    with (folder / "examples").open("wb") as entries:
        for key in np.unique(keys).tolist():
            part = table[keys == key]
            rows = plan_rows(part["length"], recipe.max_seq_length)
            part, ends = part[np.argsort(rows, kind="stable")], np.cumsum(np.bincount(rows))
            content = b"".join(column.tobytes() for column in (ends, part["digest"], part["id"], part["source"]))
            content += " ".join(recipe.args.extra_columns).encode() + part["numbers"].tobytes()
            sizes = {"count": len(ends), "examples": len(part), "digest": hashlib.sha256(content).hexdigest()}
            sizes |= {"tokens": int(part["length"].sum()), "supervised": int(part["supervised"].sum())}
            if recipe.args.preference:  # a pair is two examples
                sizes["examples"] = len(part) + int(np.count_nonzero(part["numbers"][:, -1] % part["length"]))
            report["parts"].append((SPLITS[key >> 32], key & 0xFFFFFFFF, sum(map(len, edges)) - 1, sizes))
            edges.append(ends + edges[-1][-1])
            part.tofile(entries)
    np.concatenate(edges).tofile(folder / "rows")
    report["checks"] = _checks(folder)
    (folder / "report.json").write_text(json.dumps(report))


def _count(notes: dict[str, Any], note: str, where: str, count: int = 1) -> None:
    if count:
        notes.setdefault(note, [0, where])[0] += count


def _tokenize(
    sources: list[tuple[int, Source]], recipe: Recipe, tokens: IO[bytes], entries: IO[bytes]
) -> dict[str, Any]:
    """Write every example's tokens and entry, in the order of the input."""
    args, written, kinds = recipe.args, 0, set()
    entry = struct.Struct(f"<qiiiBqQQ{len(args.extra_columns) + args.preference}d")  # _entry_type, but faster to fill
    notes: dict[str, Any] = {}
    columns: dict[str, dict[str, str]] = {source.name: {} for _, source in sources}
    ids = itertools.count()  # dropped examples keep their numbers, so that an id leads back to its record
    jobs = [(number, source, split) for number, source in sources for split in source.splits]
    for number, source, split in jobs:
        left = _quota(args, split)
        _, shortest = _minimum(args, split)
        bar = tqdm(desc=f"tokenizing {source.name}", unit=" records", delay=2, leave=False, disable=None)
        with bar, contextlib.closing(_outcomes(source.splits[split](), recipe)) as outcomes:
            for outcome in _split_texts(outcomes, recipe.max_seq_length):
                bar.update()
                if outcome.error and not args.skip_bad_records:
                    raise UserError(f"{outcome.where}: {outcome.error}. (--skip_bad_records skips such records.)")
                if outcome.error:
                    _count(notes, "skipped as bad", f"{outcome.where}: {outcome.error}")
                    next(ids)
                    continue
                columns[source.name][outcome.columns.partition(" (")[0]] = outcome.columns
                for note in sorted(outcome.notes):
                    _count(notes, note, outcome.where)
                for example, example_id in zip(outcome.examples, ids, strict=False):
                    if length := len(example.tokens):
                        content, supervised = example.tokens.tobytes(), np.count_nonzero(example.tokens >= 0)
                        place = written, length, supervised, number, SPLITS.index(split), example_id
                        digests = example.group or digest(content), digest(content)
                        numbers = [*outcome.numbers.values(), *[example.chosen_length] * args.preference]
                        entries.write(entry.pack(*place, *digests, *numbers))
                        tokens.write(content)
                        kinds.add(example.kind)
                        written, left = written + length, left - (length >= shortest)
                if left <= 0:
                    break
    return {"notes": notes, "columns": {name: [*found.values()] for name, found in columns.items()}, "kinds": [*kinds]}


def _split_texts(outcomes: Iterator[Outcome], size: int) -> Iterator[Outcome]:
    """Cut plain text into examples that fit a row. Every token is kept."""
    rest = np.empty(0, dtype=np.int32)  # of a document that goes on in the next record
    for outcome in outcomes:
        examples = []
        for example in outcome.examples:
            if example.kind != "text":
                examples.append(example)
                continue
            text = np.concatenate([rest, example.tokens])
            pieces = [text[at : at + size] for at in range(0, len(text), size)] or [text]
            rest = pieces.pop() if example.continues else text[:0]
            if len(text) < 2 and not example.continues:
                outcome.notes.add("dropped: empty")
                pieces = [text[:0]]
            examples += [Example(piece, "text") for piece in pieces]
        outcome.examples = examples
        yield outcome


def _quota(args: DataArguments, split: str) -> float:
    """How many examples to read. To be the same at any limit, --split needs them all, which a stream can't give."""
    limit = args.max_samples(split) or np.inf
    if split == "train" and args.split:
        return limit / (args.shares()[0] or 1) if args.streaming else np.inf
    return limit


def _minimum(args: DataArguments, split: str) -> tuple[str, int]:
    if split == "train":
        return "--min_train_seq_length", args.min_train_seq_length
    return "--min_eval_seq_length", args.min_eval_seq_length


_recipe: Recipe  # of a worker process


def _start_worker(recipe: Recipe) -> None:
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
        size += sum(len(v) for v in record.values() if isinstance(v, str | list)) if isinstance(record, dict) else 0
        if len(batch) == 256 or size > 1 << 19:
            yield batch
            batch, size = [], 0
    yield batch


def _outcomes(records: Iterator[Located], recipe: Recipe) -> Generator[Outcome, None, None]:
    """In order, reading only a few batches ahead, so that memory doesn't follow the size of the data."""
    linux = sys.platform == "linux"  # elsewhere a worker can't be forked, and would take seconds to import torch
    workers = recipe.args.preprocessing_num_workers or (min(len(os.sched_getaffinity(0)), 16) if linux else 1)
    batches = _batches(records)
    for batch in itertools.islice(batches, 2 if workers > 1 else None):  # small data never starts a worker
        yield from tokenize_records(batch, recipe)
    pending: collections.deque[Future[list[Outcome]]] = collections.deque()
    if (third := next(batches, None)) is None:
        return
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork" if linux else None), _start_worker, (recipe,)
    )
    try:
        for batch in itertools.chain([third], batches):
            pending.append(pool.submit(_work, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    except BrokenExecutor:
        raise UserError(
            "A tokenizing worker was killed, likely for memory. Lower --preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _select(table: np.ndarray, args: DataArguments, notes: dict[str, Any]) -> np.ndarray:
    """Apply --split, the minimum lengths and the limits, source by source."""
    keep, done = np.ones(len(table), dtype=bool), table[:0]
    for number in np.unique(table["source"]):
        mine = table["source"] == number
        if args.split and len(pool := np.flatnonzero(mine & (table["split"] == 0))):
            splits = assign_splits(table["group"][pool], args.shares(), args.seed_of_split)
            if len(done):  # a prompt that an earlier source has goes where it went there
                at = np.searchsorted(done["group"], table["group"][pool]).clip(max=len(done) - 1)
                splits = np.where(done["group"][at] == table["group"][pool], done["split"][at], splits)
            table["split"][pool] = splits
            done = np.concatenate([done, table[pool]])
            done = done[np.argsort(done["group"], kind="stable")]
        for index, split in enumerate(SPLITS):
            flag, shortest = _minimum(args, split)
            here = mine & (table["split"] == index)
            short = here & (table["length"] < shortest)
            _count(notes, f"dropped: shorter than {flag} {shortest}", split, int(short.sum()))
            keep[short] = False
            keep[np.flatnonzero(here & ~short)[args.max_samples(split) or len(table) :]] = False
    return table[keep]
