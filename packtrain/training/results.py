"""The files that make a run's checkpoints, and in the end its folder, a model that others open."""

import dataclasses
import sys
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from packtrain import console, disk
from packtrain.data.sources import Data
from packtrain.distributed import DTYPES, World
from packtrain.flags import public
from packtrain.flags.specs import ModelSource
from packtrain.flags.training import TrainingArguments
from packtrain.model import checkpoint, lora, model_card, saving, tokenization
from packtrain.model.heads import Classifier
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import OWN, Net
from packtrain.model.origin import origin_of
from packtrain.training import run_folder


@dataclass
class ResultFiles:
    """Writes the config, the tokenizer and the model card, and exports the final model."""

    args: TrainingArguments
    net: Net
    data: Data
    load_options: LoadOptions  # those that the model was loaded with

    def __post_init__(self) -> None:
        # This is decided at once, since a file that is later deleted could pass for a Hub id.
        self.hub_ids = public.hub_ids(self.flags)
        self.public_flags = public.flags(self.flags, type(self.args), self.hub_ids)

    @property
    def flags(self) -> dict[str, object]:
        """The run's flags as they are stored in its folder, which is without credentials."""
        flags = dataclasses.asdict(self.args)
        del flags["token"]
        if self.args.archive_url:
            flags["archive_url"] = _without_credentials(self.args.archive_url)
        if lora.is_adapter(self.net.model):  # of a model on the Hub, the flags could not tell
            flags["use_lora"] = True
        return flags

    def inherited_names(self) -> list[str]:
        """The files that the final model takes over from its base, such as the licence."""
        return list(origin_of(self.net.model).base_files)

    def describe_checkpoint(self, step: int, scores: Mapping[str, float], folder: Path) -> None:
        """Add all that a checkpoint needs beside its weights, to be opened as a model."""
        saving.describe(self.net.model, folder)
        self._save_tokenizer_and_processor(folder)
        (folder / model_card.CARD).write_text(self._card(step, scores), encoding="utf-8")

    def export_final(self, path: Path, step: int, scores: Mapping[str, float]) -> None:
        """Export the checkpoint at `path` into the run folder. Only rank 0 calls this."""
        args = self.args
        folder = Path(args.output_dir)
        # The run has just written or checked it, so its checksums are not computed again.
        source = ModelSource(name=str(path), access=args.source.access, checked=True)
        with disk.temporary_path(folder / "model.safetensors") as staging:
            staging.mkdir()
            dtype = DTYPES[args.save_dtype]
            saving.export(source, staging, dtype, args.merge_lora, self.load_options)
            self._save_tokenizer_and_processor(staging)
            tokenization.set_end_token(staging, self.data.tokenizer)
            if run_folder.is_free(folder, model_card.CARD):
                (staging / model_card.CARD).write_text(self._card(step, scores), encoding="utf-8")
            else:
                readme = folder / model_card.CARD
                console.notice(f"{readme} has your text, and is kept in place of a model card.")
            self._export_own_state(path, staging / "net.safetensors")
            run_folder.publish(staging, folder)

    def _save_tokenizer_and_processor(self, folder: Path) -> None:
        """These have the template and the images' size of training."""
        self.data.save_tokenizer(folder)
        if self.data.processor:
            self.data.processor.save(folder)

    def _export_own_state(self, path: Path, file: Path) -> None:
        """Copy the parameters and buffers that the net adds to its model out of the checkpoint."""
        tensors = {}
        for name, shard in self.net.own_state().items():
            tensors[name] = torch.empty(shard.shape, dtype=shard.dtype)
        if not tensors:
            return
        checkpoint.load(path, {f"model/{name}": value for name, value in tensors.items()}, World())
        saved = {name.removeprefix(OWN): value for name, value in tensors.items()}
        safetensors.torch.save_file(saved, file)

    def _card(self, step: int, scores: Mapping[str, float]) -> str:
        """The model card, whose command has the flags that are not at their defaults."""
        args = self.args
        module = type(args).__module__.rpartition(".")[2]
        script = Path(sys.argv[0]).name if module == "__main__" else f"{module}.py"
        given = {item.name for item in dataclasses.fields(args) if item.init}
        given.remove("overwrite_output_dir")  # the command gets pasted, and must delete nothing
        command = {
            name: value
            for name, value in self.public_flags.items()
            if name in given and args.changed(name)
        }
        problem_type = self.net.labels.problem_type if isinstance(self.net, Classifier) else None
        return model_card.card(script, command, self.hub_ids, step, scores, problem_type)


def _without_credentials(url: str) -> str:
    """An fsspec URL without its user, password, query and fragment. It may be a chain, a::b."""
    links = []
    for link in url.split("::"):
        try:
            parts = urllib.parse.urlsplit(link)
        except ValueError:  # no part of it can be trusted
            return public.WITHHELD
        host = parts.netloc.rpartition("@")[2]
        links.append(f"{parts.scheme}://{host}{parts.path}" if "://" in link else link)
    return "::".join(links)
