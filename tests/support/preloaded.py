"""What every process of jobs.start() begins with.

Imports and first uses take longer than most of those processes' work, so they happen once, here.
"""

import contextlib
import functools
import gc
import io
import os
import tempfile
import uuid

import shortcuts

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a forked process can't use its parent's threads
shortcuts.before_imports()
gc.disable()

import torch
from torch.distributed import device_mesh

# The runs of one job share their meshes, since each gloo group left over keeps polling.
device_mesh.init_device_mesh = functools.cache(device_mesh.init_device_mesh)

import fake_gpu  # noqa: F401
import jobs
import tiny

from packtrain.training import reporting, run_folder

shortcuts.after_imports()

import datasets  # noqa: F401

for script in ("train_diffusion", "train_dpo", "train_grpo", "bench_generate", "bench_train"):
    jobs.script_module(script)
with contextlib.suppress(ImportError):  # for the rehearsal of `make gpu`
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

torch.accelerator.current_accelerator = lambda check_available=False: None
reporting._plot = lambda records, path: None


def _renew_process_id():
    run_folder._PROCESS = uuid.uuid4().hex  # as an import would


def _warm_up(folder):
    """One run, for all that the libraries import, parse and compile only when it is first used."""
    flags = ["--model", tiny.save(f"{folder}/model"), "--data", jobs.ROOT / "examples/pirate.jsonl"]
    flags += ["--use_lora", "--max_train_samples", 1, "--max_steps", 1]
    jobs.run(*flags, "--cache_dir", folder, "--output_dir", f"{folder}/run")


os.register_at_fork(after_in_child=_renew_process_id)
with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.redirect_stdout(io.StringIO()),
    contextlib.redirect_stderr(io.StringIO()),
):
    _warm_up(folder)

gc.freeze()
gc.enable()
