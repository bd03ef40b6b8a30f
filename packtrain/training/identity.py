"""What a resumed run must share with its checkpoint.

The keys are stored in checkpoints, and errors name them, so they are never renamed.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel

from packtrain import console
from packtrain.data.sources import Data
from packtrain.flags.run import Start
from packtrain.flags.training import TrainingArguments
from packtrain.model import loading, lora, model_files
from packtrain.training import image_runs

_DATA = "--data, as packed"


def identity(
    args: TrainingArguments, start: Start, model: PreTrainedModel, data: Data
) -> dict[str, object]:
    """Describe the run's flags, model and data, in plain JSON. Call before the model is sharded."""
    found: dict[str, object] = {
        "--seed": args.seed,
        "--global_batch_size": args.global_batch_size,
        "--row_tokens": args.row_tokens,
        "--from_scratch": args.from_scratch,
    }
    if not start.legacy:
        found["--use_lora"] = lora.is_adapter(model)
    found |= {
        "--lora_rank": args.lora_rank,
        "--lora_alpha": args.lora_alpha,
        "--use_rslora": args.use_rslora,
        "--use_dora": args.use_dora,
        "--metric_for_best_model": args.metric_for_best_model,
        "--optim": args.optim,
    }
    found |= image_runs.identity(model, data)

    config = model.config.to_dict()
    found["--load_in_4bit"] = "quantization_config" in config
    for key, value in config.items():
        if key not in model_files.VOLATILE:
            found[f"the model's {key}"] = value
    found["--model's weights"] = loading.weights_identity(model, start.legacy)
    found["the choice of weights to train"] = _checksum_of_trained(model)
    found[_DATA] = data.fingerprint
    return json.loads(json.dumps(found, default=str))


def _checksum_of_trained(model: PreTrainedModel) -> int:
    checksum = 0
    for name, parameter in model.named_parameters():
        checksum = zlib.crc32(f"{name} {parameter.requires_grad}".encode(), checksum)
    return checksum


def check_identity(
    current: Mapping[str, object], stored: Mapping[str, object], path: Path, allow_data_change: bool
) -> None:
    """Refuse to resume from the checkpoint at `path` if the run is no longer the same."""
    for name, now in current.items():
        # A checkpoint lacks the keys that later releases added. A switch among them was off.
        is_switch = name.startswith("--") and isinstance(now, bool)
        then = stored.get(name, False if is_switch else now)
        if then == now:
            continue
        if name == "--metric_for_best_model" and then is None:  # a run may begin to keep its best
            continue
        if name == _DATA:
            _check_data_change(path, allow_data_change)
            continue
        is_short = len(f"{then}{now}") < 16
        change = f"was {then} and is now {now}" if is_short else "changed"
        raise console.UserError(
            f"Can't resume from {path}: {name} {change}. Undo that, or start anew with another "
            "--output_dir or --overwrite_output_dir."
        )


def _check_data_change(path: Path, is_allowed: bool) -> None:
    if not is_allowed:
        raise console.UserError(
            f"Can't resume exactly from {path}: {_DATA} changed. Its files or flags differ, or "
            "this release of packtrain reads them differently.\nUndo that, or add "
            "--allow_data_change to carry on with the data as it is read now."
        )
    console.notice(
        f"the data differs from that of {path.name}, so this resume is not exact: in this epoch, "
        "some examples may come twice and others not at all."
    )
