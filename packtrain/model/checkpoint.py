"""A run's checkpoint-N folders.

Each is written whole or not at all, is checked before use, and can be read under any parallel
layout. It holds the tensors in `state/`, and a record with the run's progress and every file's CRC.
"""

import contextlib
import json
import pickle
import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.utils import serialization

from packtrain import console, disk
from packtrain.distributed import World
from packtrain.model.nets import OWN, Net

_VERSION = 1
_RECORD = "checkpoint.json"
_MOST_FILE_THREADS = 4
_MISSING = -1  # in place of the checksum of a file that can't be read


def is_checkpoint(folder: Path | str) -> bool:
    """Whether the folder has a checkpoint's record."""
    return (Path(folder) / _RECORD).is_file()


def listed(run: Path) -> list[Path]:
    """A run's checkpoints, whole or damaged, oldest first. Another program's are left out."""
    found = []
    for path in run.glob("checkpoint-*"):
        is_numbered = re.fullmatch(r"checkpoint-\d+", path.name)
        if is_numbered and (is_checkpoint(path) or (path / "state").is_dir()):
            found.append(path)
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def files(folder: Path) -> list[str]:
    """The files that a checkpoint's record lists, then the record. Empty if that is unreadable."""
    record = disk.read_record(folder / _RECORD, crc32=dict)
    return [*record["crc32"], _RECORD] if record else []


def read_record(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's record, and refuse one from a later version of packtrain."""
    record = json.loads((folder / _RECORD).read_text())
    version = record["format_version"]
    if version > _VERSION:
        raise console.UserError(
            f"{folder} has format version {version}. Upgrade packtrain to open it."
        )
    return record


# ---------------------------------------------------------------- writing


def save(
    folder: Path,
    net: Net,
    optimizer: torch.optim.Optimizer | None,
    world: World,
    record: Mapping[str, object],
    describe: Callable[[Path], None],
) -> None:
    """Write a checkpoint at a temporary path, sync it, and rename it. Every rank must call this.

    `describe` adds the files that make the folder a model: the config and the tokenizer.
    """
    tensors = _weights(net)
    if optimizer:
        tensors |= _optimizer_state(net, optimizer)
    cleanup = contextlib.ExitStack()  # on rank 0, it holds the temporary path

    def begin() -> Path:
        temporary = cleanup.enter_context(disk.temporary_path(folder))
        with disk.writing(folder):
            temporary.mkdir()
            describe(temporary)
        return temporary

    def publish(temporary: Path, checksums: dict[str, int]) -> None:
        full_record = {"format_version": _VERSION, **record, "crc32": checksums}
        (temporary / _RECORD).write_text(json.dumps(full_record, indent=1))
        disk.publish(temporary, folder, last=[_RECORD])

    try:
        with disk.writing(folder), cleanup:
            temporary = world.on_rank_zero(begin)
            _save_tensors(temporary, tensors, world)
            names = world.on_rank_zero(lambda: disk.files_in(temporary))
            checksums = _checksums(temporary, names, world)
            world.on_rank_zero(lambda: publish(temporary, checksums))
    except disk.WriteError as error:
        message = str(error)
        earlier = listed(folder.parent)
        if earlier:
            message += f" {earlier[-1].name} is whole."
        raise disk.WriteError(message) from error


def _save_tensors(folder: Path, tensors: dict[str, Tensor], world: World) -> None:
    # From a GPU, torch overlaps copying and writing only if it has one thread.
    threads = _file_threads() if world.device.type == "cpu" else 1
    writer = dcp.FileSystemWriter(folder / "state", thread_count=threads)
    # torch's checksums take half the time, and nothing reads them: the record has its own.
    no_checksums = serialization.config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]
    with _dcp_errors_as(OSError), no_checksums:
        dcp.save(
            tensors,
            storage_writer=writer,
            process_group=world.host_group,
            no_dist=world.size == 1,
        )


def _file_threads() -> int:
    """How many files to write or check at once."""
    return min(torch.get_num_threads(), _MOST_FILE_THREADS)


@contextlib.contextmanager
def _dcp_errors_as(make_error: Callable[[str], Exception]) -> Iterator[None]:
    """Raise `make_error(cause)` in place of torch's CheckpointException, which is no Exception."""
    try:
        with warnings.catch_warnings():
            # Running in one process is intended.
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        raise make_error(_cause(error)) from error


def _cause(error: BaseException) -> str:
    """One short line on what went wrong, in the operating system's words if it has any."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))  # the first rank's error and its traceback
    if isinstance(error.__context__, OSError):
        error = error.__context__
    return " ".join(str(error).split())[:200]


def _weights(net: Net) -> dict[str, Tensor]:
    """The net's tensors, by their keys in a checkpoint. Under LoRA the frozen base is left out."""
    tensors: dict[str, Tensor] = {
        name: weight for name, weight in net.weights.items() if not name.startswith(OWN)
    }
    if hasattr(net.model, "peft_config"):
        tensors = {name: weight for name, weight in tensors.items() if weight.requires_grad}
    else:
        persistent = net.model.state_dict().keys()
        buffers = net.model.named_buffers()
        tensors |= {name: buffer for name, buffer in buffers if name in persistent}
    tensors |= net.own_state()
    return {f"model/{name}": tensor.detach() for name, tensor in tensors.items()}


def _optimizer_state(net: Net, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The optimizer's state by parameter name, since its groups differ between parallel layouts."""
    tensors = {}
    for name, parameter in net.weights.items():
        for field, value in optimizer.state.get(parameter, {}).items():
            if value is not None:
                # As a tensor, a plain number is not pickled.
                tensors[f"optimizer/{name}/{field}"] = torch.as_tensor(value)
    return tensors


# ---------------------------------------------------------------- removing and archiving


def remove(folder: Path) -> None:
    """Delete the files that a checkpoint's record lists, but for any that the user has changed.

    The record goes last, so that this can be done again after a kill.
    """
    names = [] if folder.is_symlink() else files(folder)
    if not names:
        kept = set_aside(folder, "kept")
        console.notice(f"{folder} is a link or has no record of its files. It is kept as {kept}.")
        return
    edited = _edited_files(folder)
    disk.delete(folder, [name for name in names if name not in edited])
    if edited:
        kept = set_aside(folder, "kept")
        console.notice(
            f"{folder / edited[0]} was changed since it was written. It is kept in {kept}."
        )
    for emptied in (folder / "state", folder):
        with contextlib.suppress(OSError):  # what someone else put there stays
            emptied.rmdir()


def _edited_files(folder: Path) -> list[str]:
    """The checkpoint's files that are still there, but no longer as they were written."""
    expected = read_record(folder)["crc32"]
    # The tensors' files are too large to read again, and no one edits them.
    small = [name for name in expected if not name.endswith(".distcp")]
    found = _checksums(folder, small, World())
    return [name for name, crc in found.items() if crc not in (_MISSING, expected[name])]


def set_aside(folder: Path, why: str) -> str:
    """Give a checkpoint a name that no run resumes from or deletes, and return that name."""
    name = f"{folder.name}.{why}-{time.time():.0f}"
    folder.rename(folder.with_name(name))
    return name


def archive(folder: Path, url: str) -> bool:
    """Copy a checkpoint to url/checkpoint-N unless it is there. Returns whether it is there now."""
    try:
        _upload(folder, url)
    except Exception as error:  # each store has errors of its own
        console.notice(
            f"{folder.name} could not be copied to --archive_url, and is kept until it can: "
            f"{_cause(error)}"
        )
        return False
    return True


def _upload(folder: Path, url: str) -> None:
    """Copy a checkpoint to a store, but never over files that are not from an earlier attempt."""
    import fsspec

    store, root = fsspec.url_to_fs(url)
    target = f"{root.rstrip('/')}/{folder.name}"
    record = (folder / _RECORD).read_bytes()
    if store.exists(f"{target}/{_RECORD}"):
        if store.cat_file(f"{target}/{_RECORD}") == record:
            return
        raise FileExistsError("another checkpoint of that name is there")
    marker = f"{target}/{_RECORD}.partial"  # says that what is there is our own unfinished copy
    if not store.exists(marker) and store.find(target):
        raise FileExistsError("other files are there under that name")
    store.makedirs(f"{target}/state", exist_ok=True)
    store.pipe_file(marker, record)
    for name in files(folder):  # the record comes last, and marks the copy as whole
        store.put_file(str(folder / name), f"{target}/{name}")
    store.rm_file(marker)


# ---------------------------------------------------------------- checking


def damage(folder: Path, world: World) -> str | None:
    """What is wrong with a checkpoint's files, or None. Every rank must call this."""
    try:
        expected = read_record(folder)["crc32"]
    except (OSError, ValueError, KeyError, TypeError):
        return f"its {_RECORD} can't be read"
    found = _checksums(folder, list(expected), world)
    for name, crc in expected.items():
        if found[name] != crc:
            return f"{name} is missing" if found[name] == _MISSING else f"{name} has changed"
    return None


def _checksums(folder: Path, names: list[str], world: World) -> dict[str, int]:
    """Each file's CRC-32. The files are split across the ranks, and every rank gets all results."""
    own_names = names[world.rank :: world.size]
    with ThreadPoolExecutor(_file_threads()) as threads:
        crcs = threads.map(_crc32, [folder / name for name in own_names])
    own = dict(zip(own_names, crcs, strict=True))
    return {name: crc for of_rank in world.gather(own) for name, crc in of_rank.items()}


def _crc32(path: Path) -> int:
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
    except OSError:
        return _MISSING
    return crc


# ---------------------------------------------------------------- reading


def _is_metadata_class(module: str, name: str) -> bool:
    """Whether torch itself pickles this name into a checkpoint's metadata."""
    if module == "torch.distributed.checkpoint.metadata":
        return isinstance(vars(dcp.metadata).get(name), type)
    if module == "torch":
        return name == "Size" or isinstance(vars(torch).get(name), torch.dtype)
    if module.startswith("pathlib"):
        return name in ("PosixPath", "WindowsPath")
    return (module, name) in (
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
    )


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the classes of torch's own checkpoint metadata."""

    def find_class(self, module: str, name: str) -> object:
        if not _is_metadata_class(module, name):
            raise console.UserError(
                f"This checkpoint's metadata asks to run {module}.{name}, "
                "so packtrain did not write it."
            )
        return super().find_class(module, name)


class _SafeReader(dcp.FileSystemReader):
    """A reader that runs no code from a checkpoint. torch's own unpickles whatever is there."""

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        entries = metadata.state_dict_metadata.values()
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in entries):
            raise console.UserError(
                f"{self.path} holds pickled objects, so packtrain did not write it."
            )
        return metadata


def load(folder: Path, tensors: dict[str, Tensor], world: World) -> None:
    """Fill tensors, whole or sharded, in place from a checkpoint."""
    with _dcp_errors_as(lambda cause: console.UserError(f"Can't read {folder}: {cause}")):
        reader = _SafeReader(folder / "state")
        reader.read_metadata()  # first, since inside dcp.load() torch 2.11 would hide a refusal
        dcp.load(
            tensors, storage_reader=reader, process_group=world.host_group, no_dist=world.size == 1
        )


def restore(folder: Path, net: Net, optimizer: torch.optim.Optimizer | None, world: World) -> None:
    """Load the weights and, if there is an optimizer, its state."""
    stored = _SafeReader(folder / "state").read_metadata().state_dict_metadata
    state = {}
    if optimizer:
        stepped = {key.split("/")[1] for key in stored if key.startswith("optimizer/")}
        _create_optimizer_state(net, optimizer, stepped)
        state = _optimizer_state(net, optimizer)

    weights = _weights(net)
    absent = [key for key in weights if key.startswith(f"model/{OWN}") and key not in stored]
    for key in absent:
        name = key.removeprefix("model/")
        console.notice(f"{folder.name} does not have {name}, which keeps its initial value.")
        del weights[key]

    load(folder, weights | state, world)
    if optimizer:
        _restore_plain_numbers(net, optimizer, state)


def _create_optimizer_state(net: Net, optimizer: torch.optim.Optimizer, names: set[str]) -> None:
    """Take a step on zero gradients, since an optimizer makes its state in its first step.

    The step may move the named weights, so they must be loaded afterwards.
    """
    for name, parameter in net.weights.items():
        parameter.grad = torch.zeros_like(parameter) if name in names else None
    optimizer.step()
    optimizer.zero_grad()


def _restore_plain_numbers(
    net: Net, optimizer: torch.optim.Optimizer, loaded: dict[str, Tensor]
) -> None:
    """Some optimizers count their steps in a plain number, which loading can't fill in place."""
    for key, value in loaded.items():
        _, name, field = key.split("/")
        state = optimizer.state[net.weights[name]]
        if not isinstance(state[field], Tensor):
            state[field] = value.item()
