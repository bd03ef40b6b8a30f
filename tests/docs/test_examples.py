"""The docs' commands parse, their Python runs, and the files that they name exist."""

import ast
import re
import shlex

import jobs
import pytest
import transformers

from packtrain import cli, train

PAGES = sorted([*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")])
SCRIPTS = [path for path in sorted(jobs.ROOT.glob("*.py")) if path.stem != "patches"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Files that the docs name, and that are the user's or another project's.
NOT_OURS = {"FILE.py", "models.py", "rewards.py", "convert_hf_to_gguf.py", "preprocess_data.py"}


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), flags=re.DOTALL)


def commands(path):
    """Each (script, flags) that a page's shell blocks or a script's docstring would run."""
    if path.suffix == ".py":
        text = ast.get_docstring(ast.parse(path.read_text()))
    else:
        text = "\n".join(blocks(path, "bash"))
    names = "|".join(script.stem for script in SCRIPTS)
    pattern = rf"^ *(?:python|torchrun|srun)\b.*? ({names})\.py (.*)"
    for script, flags in re.findall(pattern, text.replace("\\\n", " "), flags=re.MULTILINE):
        yield script, shlex.split(flags, comments=True)


@pytest.mark.parametrize("path", [*PAGES, *SCRIPTS], ids=lambda path: path.name)
def test_every_command_is_accepted(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(jobs.ROOT / "examples")
    found = list(commands(path))
    assert found or path.suffix == ".md"
    for script, flags in found:
        is_the_users = "--config" in flags and "examples/" not in " ".join(flags)
        is_abridged = "..." in flags or bool({"$DATA", "$FLAGS", "$STUDENT"} & {*flags})
        if not (is_the_users or is_abridged):
            cli.parse(jobs.script_module(script).Args, flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_and_the_names_of_files_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", name).replace(" ", "-") for name in headings]

    ours = [*jobs.ROOT.glob("*.py"), *jobs.ROOT.glob("packtrain/**/*.py")]
    for name in set(re.findall(r"`([\w/]+\.py)`", text)) - NOT_OURS:
        assert (jobs.ROOT / name).exists() or name in [path.name for path in ours], name


def run_python(page, model_dir, **names):
    """Run a page's Python blocks in order, on the tiny model. Returns the names that they set."""
    for block in blocks(jobs.ROOT / "docs" / page, "python"):
        exec(block.replace(MODEL, str(model_dir)), names)
    return names


def test_the_python_for_prompts_sampling_and_rewards_runs(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(model_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    args = train.Args(model=model_dir, data=jobs.ROOT / "examples/sums.jsonl", dry_run=True)

    prompt = run_python("data.md", model_dir, args=args, tokenizer=tokenizer)["prompts"]["train"][0]
    generator = run_python("generation.md", model_dir)["generator"]
    assert len(generator(["Why?", "How?"])) == 2
    reward = run_python("rewards.md", model_dir)["right_and_tidy"]
    assert reward(["It is 2.", "It is 3."], answer=["2", "2"]) == [1, 0]

    given = {"prompt": prompt, "prompt_ids": prompt.input_ids, "next_turn_ids": [9, 10]}
    names = run_python("engine.md", model_dir, model=model, tokenizer=tokenizer, **given)
    assert len(names["replies"]) == len(names["rewards"]) == 8
    assert all(reply.reused >= len(prompt.input_ids) for reply in names["replies"])


def test_the_python_for_stock_transformers_and_peft_runs(model_dir, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", model_dir, *chats, "--max_steps", 1, "--use_lora"]
    jobs.run(*flags, "--output_dir", "runs/lora")
    jobs.run(*flags, "--load_in_4bit", "--output_dir", "runs/qlora")
    jobs.run("--model", "runs/lora", "--merge_lora", "--output_dir", "models/chat", script="export")
    for page in ("exporting.md", "lora.md"):
        assert run_python(page, model_dir)["model"].peft_config["default"].r == 16
