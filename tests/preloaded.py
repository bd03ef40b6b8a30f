"""What every process of jobs.start() begins with. Importing it takes longer than most of their work."""

import contextlib
import functools
import gc
import os

import card  # noqa: F401

import cli
import parallel
import progress
import quantization
import train  # noqa: F401

with contextlib.suppress(cli.UserError):
    quantization.bitsandbytes()  # before peft does, as in conftest.py

import datasets  # noqa: F401
import peft  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.optimization  # noqa: F401

os.fsync = os.fstat
progress._plot = lambda records, path: None
parallel.init_device_mesh = functools.cache(parallel.init_device_mesh)  # each gloo group left over keeps polling
gc.freeze()
