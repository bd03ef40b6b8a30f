"""docs/flags.md is current, every flag has help, and the pages name only flags that exist."""

import re

import jobs
import pytest

from packtrain import flag_reference, flag_types
from packtrain.console import UserError

PAGES = sorted([*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")])
# The flags that the pages name, and that are no field of a script or a benchmark.
OTHER_FLAGS = {
    "the parser itself": "config help version model_name_or_path data_path",
    "a fork, in docs/forking.md": "flag",
    "tests/gpu_report.py": "only rehearse seconds",
    "torchrun": "nproc_per_node nnodes node_rank master_addr master_port max_restarts log_dir "
    "rdzv_backend rdzv_endpoint rdzv_id shutdown_timeout",
    "Slurm": "nodes requeue signal time",
    "pip": "no_build_isolation",
    "vLLM and llama.cpp": "enable_lora lora_modules max_lora_rank chat_template jinja dtype",
    "lm-eval": "apply_chat_template include_path model_args tasks",
    "other trainers": "hub_token pipeline_model_parallel_size tensor_model_parallel_size "
    "reset_attention_mask run_mode seq_length train_iters",
}


def test_the_page_is_current():
    is_current = (jobs.ROOT / "docs/flags.md").read_text() == flag_reference.page()
    assert is_current, "docs/flags.md is stale. Run `make docs`."


def test_the_page_covers_every_script():
    scripts = {path.stem for path in jobs.ROOT.glob("*.py")} - {"patches"}
    assert set(flag_reference.SCRIPTS) == scripts


@pytest.mark.parametrize("script", flag_reference.SCRIPTS)
def test_every_flag_has_help_and_a_row(script):
    cls = flag_reference.flags_of(script)
    owners = [owner for owner in cls.__mro__ if hasattr(owner, "__dataclass_fields__")]
    flags = [flag for owner in owners for flag in flag_reference.declared(owner)]
    without_help = [flag.name for flag in flags if not flag.help]
    assert not without_help, "write a comment above each of these fields"
    rows = re.findall(r"^\| `--(\w+)", (jobs.ROOT / "docs/flags.md").read_text(), re.MULTILINE)
    assert flag_types.hints(cls).keys() <= set(rows), "Run `make docs`."


def test_a_flag_counts_as_refused_only_if_the_script_never_takes_it():
    def refused(script):
        return flag_reference.refused(flag_reference.flags_of(script))

    assert refused("train") == refused("export") == []
    assert refused("pack_data") == ["load_in_4bit"]
    assert {"metrics", "lora_dropout", "text_column"} <= set(refused("train_dpo"))
    # The first needs --ref_model, and the second has a choice that works.
    assert not {"eval_only", "train_on"} & set(refused("train_dpo"))


def test_the_command_replaces_only_its_own_page(tmp_path, monkeypatch):
    page = (jobs.ROOT / "docs/flags.md").read_text()
    monkeypatch.setattr(flag_reference, "page", lambda: page)
    (tmp_path / "flags.md").write_text(page[:200])
    flag_reference.main(flag_reference.Args(output_file=tmp_path / "flags.md"))
    assert (tmp_path / "flags.md").read_text() == page

    (tmp_path / "notes.md").write_text("# Flags\n\nMy own notes.\n")
    with pytest.raises(UserError, match="is not a reference of flags"):
        flag_reference.main(flag_reference.Args(output_file=tmp_path / "notes.md"))


@pytest.fixture(scope="module")
def known_flags():
    benchmarks = [path.stem for path in jobs.ROOT.glob("packtrain/bench/bench_*.py")]
    known = set(" ".join(OTHER_FLAGS.values()).split())
    for name in [*flag_reference.SCRIPTS, *benchmarks, "census"]:
        known |= flag_types.hints(jobs.script_module(name).Args).keys()
    return known


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_flag_that_a_page_names_exists(page, known_flags):
    # test_examples.py parses the commands in the blocks.
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    code = " ".join(re.findall(r"`([^`]+)`", prose))
    named = {name.replace("-", "_") for name in re.findall(r"(?<![\w-])--([a-z][\w-]*)", code)}
    unknown = sorted(named - known_flags)
    assert not unknown, "if it is another program's flag, add it to OTHER_FLAGS"
