"""What every process of jobs.start() begins with. Importing and first uses take longer than most of their work."""

import contextlib
import functools
import gc
import io
import os
import re
import tempfile
import uuid

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a forked process can't use its parent's threads
gc.disable()
re._MAXCACHE = 100_000  # as in conftest.py

import fake_gpu  # noqa: F401
import jobs
import tiny
import torch

from packtrain import console, distributed
from packtrain.model import quantization
from packtrain.training import reporting, run_folder

with contextlib.suppress(console.UserError):
    quantization.bitsandbytes()  # before peft does, as in conftest.py

import datasets  # noqa: F401

os.fsync = os.fstat
torch.accelerator.current_accelerator = lambda check_available=False: None
reporting._plot = lambda records, path: None
# Each gloo group left over keeps polling.
distributed.init_device_mesh = functools.cache(distributed.init_device_mesh)
# As an import would.
os.register_at_fork(after_in_child=lambda: vars(run_folder).update(_PROCESS=uuid.uuid4().hex))

# One run, for all that the libraries import, parse and compile only when it is first used.
with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
    flags = [
        "--model",
        tiny.save(f"{folder}/model"),
        "--data",
        jobs.ROOT / "examples/pirate.jsonl",
        "--use_lora",
    ]
    flags += [
        "--max_train_samples",
        1,
        "--max_steps",
        1,
        "--cache_dir",
        folder,
        "--output_dir",
        f"{folder}/run",
    ]
    with contextlib.redirect_stderr(io.StringIO()):
        jobs.run(*flags)

gc.freeze()
gc.set_threshold(100_000)
gc.enable()
