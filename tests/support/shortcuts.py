"""Settings that spare every test process work on which no test depends."""

import contextlib
import functools
import gc
import logging
import os
import re

_STACK_SLOTS = 70_000  # just over 512 KiB, which CPython rounds up to 1 MiB


def before_imports():
    """Set what the libraries read when they are imported."""
    # Tiny models gain nothing from threads, or from vector code, which takes long to compile.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # nor from loading weights in threads
    os.environ.setdefault("SYMPY_CACHE_SIZE", "None")  # compiling asks the same questions again
    os.environ.setdefault("TORCH_DYNAMO_RUN_GC_AFTER_COMPILE", "0")
    # With sizes that change all the time, filling this cache takes longer than it saves.
    os.environ.setdefault("TORCH_FAKE_TENSOR_DISPATCH_CACHE", "0")
    os.fsync = os.fstat  # no test cuts the power, so none need wait for the disk
    # torch and transformers are a million objects, and searching them for cycles is slow.
    gc.set_threshold(1_000_000)
    # Loading a model compiles more patterns than the usual 512, and so would compile them again.
    re._MAXCACHE = 100_000
    logging.disable(logging.INFO)  # torch logs every tensor of a checkpoint


@functools.cache
def after_imports():
    """Make, once, the changes that need torch itself."""
    import torch.fx.config

    from packtrain import console
    from packtrain.model import quantization

    with contextlib.suppress(console.UserError):
        quantization.bitsandbytes()  # before stock peft imports it, and it turns to the Hub
    torch.fx.config.do_not_emit_stack_traces = True  # one for each node of a compiled graph
    # To seed a device that has not started, torch formats a whole traceback.
    for device in (torch.cuda, torch.xpu, torch.mtia):
        if not device.is_available():
            device.manual_seed_all = lambda seed: None


def with_a_large_stack(function, *args):
    """Call a function with room for all the frames under it, which saves a tenth of a test's time.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses the
    end of a chunk. This function's own frame is so large that it gets a chunk with room to spare.
    """
    return function(*args)


with_a_large_stack.__code__ = with_a_large_stack.__code__.replace(co_stacksize=_STACK_SLOTS)
