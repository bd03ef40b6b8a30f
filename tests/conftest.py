import gc
import json
import logging
import sys

import pytest
import shortcuts
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
shortcuts.before_imports()

# These go first, in this order, so that the workers end together.
LONGEST_FILES = [
    "test_compile",
    "test_parallel",
    "test_bench",
    "test_emulated_gpu",
    "test_long_rows",
    "test_model_types",
    "test_recovery",
    "test_sampling",
    "test_families",
    "test_quantization",
    "test_train_diffusion",
    "test_train_dpo",
    "test_train_masked",
    "test_train_grpo",
    "test_train_images",
    "test_train",
    "test_models",
    "test_lora",
    "test_planning",
    "test_install",
    "test_forking",
    "test_train_distill",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Run the whole session on a large stack: this hook calls the other plugins' in its place."""
    plugins = config.pluginmanager
    others = plugins.subset_hook_caller("pytest_cmdline_main", [sys.modules[__name__]])
    return shortcuts.with_a_large_stack(lambda: others(config=config))


def pytest_collection_finish():
    gc.freeze()  # the modules


def pytest_runtest_teardown():
    gc.collect()
    gc.freeze()  # what is left are modules and caches, which no later search need visit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide any accelerator from tests not marked gpu, which compare runs bit for bit on the CPU."""
    import torch

    shortcuts.after_imports()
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


@pytest.fixture
def logged():
    """The messages that patches.py logs during the test."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("packtrain")
    logger.disabled = False
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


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
