import contextlib
import gc
import json
import os
import re

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads
# Or from vector code, which takes long to compile.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.fsync = os.fstat  # no test cuts the power, so none need wait for the disk
# torch and transformers are a million objects, and searching them for cycles is slow
gc.set_threshold(100_000)
# Loading a model compiles more patterns than the usual 512, and so would compile them again.
re._MAXCACHE = 100_000


def pytest_collection_modifyitems(items):
    """Files of slow tests go first, so that the workers end together."""
    items.sort(key=lambda item: not item.getparent(pytest.Module).get_closest_marker("slow"))


def pytest_runtest_teardown():
    gc.collect()
    gc.freeze()  # what is left are modules and caches, which no later search need visit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked gpu see an accelerator: the others compare runs bit for bit, or with CPU processes."""
    import torch

    from packtrain import console
    from packtrain.model import quantization

    with contextlib.suppress(console.UserError):
        quantization.bitsandbytes()  # before stock peft imports it, and it turns to the Hub
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu"):
            patch.setattr(
                torch.accelerator, "current_accelerator", lambda check_available=False: None
            )
        if not item.get_closest_marker("plot"):  # drawing loss.png would be most of a tiny run
            patch.setattr("packtrain.training.reporting._plot", lambda records, path: None)
        return (yield)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Flags for 30 uneven chats with one system prompt, in about 14 rows."""
    folder = tmp_path_factory.mktemp("chats")
    with (folder / "chats.jsonl").open("w") as file:
        for i in range(30):
            turns = [
                ("system", "Be brief."),
                ("user", f"{i} + {i}?"),
                ("assistant", f"{2 * i}" + " yes" * (i % 7)),
            ]
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}),
                file=file,
            )
    return [
        "--data",
        str(folder / "chats.jsonl"),
        "--max_seq_length",
        "160",
        "--cache_dir",
        str(folder / "cache"),
    ]


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny Llama with its tokenizer and chat template."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"))
