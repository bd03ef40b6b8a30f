"""The checkpoint-N folder: written whole or not at all, checked before use, readable in any layout."""

import contextlib
import json
import pickle
import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from packtrain import console, disk
from packtrain.distributed import World
from packtrain.model.nets import OWN, Net

_VERSION = 1
_RECORD = "checkpoint.json"


def is_checkpoint(folder: Path | str) -> bool:
    return (Path(folder) / _RECORD).is_file()


def listed(run: Path) -> list[Path]:
    """A run's checkpoints, whole or damaged, oldest first. Another program's are not among them."""
    named = [
        path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)
    ]
    found = [path for path in named if is_checkpoint(path) or (path / "state").is_dir()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def files(folder: Path) -> list[str]:
    """What a checkpoint's record lists, and then the record. Nothing, if that can't be read."""
    record = disk.read_record(folder / _RECORD, crc32=dict)
    return [*record["crc32"], _RECORD] if record else []


def read_record(folder: Path) -> dict[str, Any]:
    record = json.loads((folder / _RECORD).read_text())
    if record["format_version"] > _VERSION:
        raise console.UserError(
            f"{folder} has format version {record['format_version']}. Upgrade packtrain to open it."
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
    """Write aside, flush, then rename. describe() adds what makes the folder a model: config and tokenizer."""
    tensors = _weights(net) | (_optimizer_state(net, optimizer) if optimizer else {})
    stack = contextlib.ExitStack()  # on rank 0, it holds the draft

    def begin() -> Path:
        draft = stack.enter_context(disk.temporary_path(folder))
        with disk.writing(folder):
            draft.mkdir()
            describe(draft)
        return draft

    def publish(draft: Path, checksums: dict[str, int]) -> None:
        whole = {"format_version": _VERSION, **record, "crc32": checksums}
        (draft / _RECORD).write_text(json.dumps(whole, indent=1))
        disk.publish(draft, folder, last=[_RECORD])

    try:
        with disk.writing(folder), stack:
            draft = world.on_rank_zero(begin)
            with _distributed_checkpoint(OSError):
                alone = world.size == 1
                dcp.save(
                    tensors,
                    checkpoint_id=draft / "state",
                    process_group=world.host_group,
                    no_dist=alone,
                )
            checksums = _checksums(draft, world.on_rank_zero(lambda: disk.files_in(draft)), world)
            world.on_rank_zero(lambda: publish(draft, checksums))
    except disk.WriteError as error:
        kept = listed(folder.parent)
        raise disk.WriteError(
            f"{error} {kept[-1].name} is whole." if kept else str(error)
        ) from error


@contextlib.contextmanager
def _distributed_checkpoint(failure: Callable[[str], Exception]) -> Iterator[None]:
    """Around torch's saving and loading, whose own error is no Exception."""
    try:
        with warnings.catch_warnings():
            # One process is meant.
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        raise failure(_cause(error)) from error


def _weights(net: Net) -> dict[str, Tensor]:
    """Under LoRA, the frozen base is left where it came from."""
    tensors: dict[str, Tensor] = {
        name: p for name, p in net.weights.items() if not name.startswith(OWN)
    }
    if hasattr(net.model, "peft_config"):
        tensors = {name: p for name, p in tensors.items() if p.requires_grad}
    else:
        stored = net.model.state_dict().keys()
        tensors |= {name: buffer for name, buffer in net.model.named_buffers() if name in stored}
    return {
        f"model/{name}": tensor.detach() for name, tensor in (tensors | net.own_state()).items()
    }


def _optimizer_state(net: Net, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Keyed by parameter name, since groups and their numbering differ between layouts."""
    return {
        f"optimizer/{name}/{key}": torch.as_tensor(value)  # as tensors, nothing is pickled
        for name, parameter in net.weights.items()
        for key, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    error = error.__context__ if isinstance(error.__context__, OSError) else error
    return " ".join(str(error).split())[:200]


def remove(folder: Path) -> None:
    """Delete the files that its record lists, and the record last, so that this can be done again after a kill."""
    if folder.is_symlink() or not (names := files(folder)):
        console.notice(
            f"{folder} is a link or has no record of its files. It is kept as {set_aside(folder, 'kept')}."
        )
        return
    # The tensors' files are too large to read again, and no one edits them.
    sums, small = (
        read_record(folder)["crc32"],
        [name for name in names[:-1] if not name.endswith(".distcp")],
    )
    edited = [
        name
        for name, crc in _checksums(folder, small, World()).items()
        if crc not in (-1, sums[name])
    ]
    disk.delete(folder, [name for name in names if name not in edited])
    if edited:
        console.notice(
            f"{folder / edited[0]} was changed since it was written. It is kept in {set_aside(folder, 'kept')}."
        )
    for emptied in (folder / "state", folder):
        with contextlib.suppress(OSError):  # what someone else put there stays
            emptied.rmdir()


def set_aside(folder: Path, why: str) -> str:
    """Give a checkpoint a name that no run resumes from or deletes."""
    return folder.rename(folder.with_name(f"{folder.name}.{why}-{time.time():.0f}")).name


def archive(folder: Path, url: str) -> bool:
    """Copy a checkpoint to url/checkpoint-N, unless it is there. Returns whether it is there now."""
    import fsspec

    try:
        store, root = fsspec.url_to_fs(url)
        target, record = f"{root.rstrip('/')}/{folder.name}", (folder / _RECORD).read_bytes()
        if store.exists(f"{target}/{_RECORD}"):
            if store.cat_file(f"{target}/{_RECORD}") == record:
                return True
            raise FileExistsError("another checkpoint of that name is there")
        # Says that what is there is a copy of ours, cut short.
        begun = f"{target}/{_RECORD}.partial"
        if not store.exists(begun) and store.find(target):
            raise FileExistsError("other files are there under that name")
        store.makedirs(f"{target}/state", exist_ok=True)
        store.pipe_file(begun, record)
        for name in files(folder):  # the record last: it marks the copy as whole
            store.put_file(str(folder / name), f"{target}/{name}")
        store.rm_file(begun)
    except Exception as error:  # each store has errors of its own
        console.notice(
            f"{folder.name} could not be copied to --archive_url, and is kept until it can: {_cause(error)}"
        )
        return False
    return True


# ---------------------------------------------------------------- reading


def _checksums(folder: Path, names: list[str], world: World) -> dict[str, int]:
    """The ranks share the files out. A missing one gives -1."""
    sums = {}
    for name in names[world.rank :: world.size]:
        try:
            with (folder / name).open("rb") as file:
                sums[name] = 0
                while block := file.read(1 << 22):
                    sums[name] = zlib.crc32(block, sums[name])
        except OSError:
            sums[name] = -1
    return {name: crc for part in world.gather(sums) for name, crc in part.items()}


def damage(folder: Path, world: World) -> str | None:
    """What is wrong with a checkpoint's files, or None."""
    try:
        expected = read_record(folder)["crc32"]
    except (OSError, ValueError, KeyError, TypeError):
        return f"its {_RECORD} can't be read"
    found = _checksums(folder, list(expected), world)
    for name, crc in expected.items():
        if found[name] != crc:
            return f"{name} is missing" if found[name] < 0 else f"{name} has changed"
    return None


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (
            (
                module == "torch.distributed.checkpoint.metadata"
                and isinstance(vars(dcp.metadata).get(name), type)
            )
            or (
                module == "torch"
                and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype))
            )
            or (module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"))
            or (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
            or (module, name) == ("torch.serialization", "_get_layout")
        ):
            return super().find_class(module, name)
        raise console.UserError(
            f"This checkpoint's metadata asks to run {module}.{name}, so packtrain did not write it."
        )


class _Reader(dcp.FileSystemReader):
    """torch's reader unpickles whatever the metadata file holds; this one takes torch's own metadata classes only."""

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _MetadataOnly(file).load()
        if not all(
            isinstance(item, dcp.TensorStorageMetadata)
            for item in metadata.state_dict_metadata.values()
        ):
            raise console.UserError(
                f"{self.path} holds pickled objects, so packtrain did not write it."
            )
        return metadata


def load(folder: Path, tensors: dict[str, Tensor], world: World) -> None:
    """Fill tensors, whole or sharded, in place."""
    with _distributed_checkpoint(lambda cause: console.UserError(f"Can't read {folder}: {cause}")):
        # Inside load(), torch 2.11 would hide a refusal.
        (reader := _Reader(folder / "state")).read_metadata()
        dcp.load(
            tensors, storage_reader=reader, process_group=world.host_group, no_dist=world.size == 1
        )


def restore(folder: Path, net: Net, optimizer: torch.optim.Optimizer | None, world: World) -> None:
    """Load the weights and, if there is an optimizer, its state."""
    stored = _Reader(folder / "state").read_metadata().state_dict_metadata
    stepped = {key.split("/")[1] for key in stored if key.startswith("optimizer/")}
    state = {}
    if optimizer:
        # An optimizer makes its state in its first step, so take one. The weights are loaded afterwards.
        for name, parameter in net.weights.items():
            parameter.grad = torch.zeros_like(parameter) if name in stepped else None
        optimizer.step()
        optimizer.zero_grad()
        state = _optimizer_state(net, optimizer)
    weights = _weights(net)
    for key in [key for key in weights if key.startswith(f"model/{OWN}") and key not in stored]:
        console.notice(
            f"{folder.name} does not have {key.removeprefix('model/')}, which keeps its initial value."
        )
        del weights[key]
    load(folder, weights | state, world)
    if optimizer:
        for key, value in state.items():
            _, name, field = key.split("/")
            own = optimizer.state[net.weights[name]]
            if not isinstance(own[field], Tensor):
                own[field] = value.item()  # some optimizers count their steps in a plain number
