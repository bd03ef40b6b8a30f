"""Generate text with a causal or a diffusion model, and score it.

python generate.py --model runs/demo --prompt "Why is the sea salty?"      # one answer, as it is written
python generate.py --model runs/demo --temperature 0.7                     # no prompt: a chat
python generate.py --model runs/demo --data test.jsonl --output_file out.jsonl --metrics exact_match,rouge
python generate.py --output_file out.jsonl --metrics bleu                  # score that file again
torchrun --nproc_per_node 8 generate.py --model runs/diffusion --data test.jsonl --output_file out.jsonl \\
    --num_inference_diffusion_steps 1 10 100 --metrics rouge               # quality against time
"""

import inspect
from dataclasses import dataclass, field, fields
from typing import Literal

import cli
from arguments import MetricArguments, ModelArguments
from cli import UserError
from data_arguments import RecordArguments
from diffusion_arguments import MaskedSettings, SamplerArguments, UnmaskingArguments
from metrics import needs_tokenizer


@dataclass
class Args(RecordArguments, MetricArguments, SamplerArguments, UnmaskingArguments):
    """Generating.

    The flags that name columns and templates are in data_arguments.py, and diffusion's in diffusion_arguments.py.
    """

    model: str = ""  # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    data: list[str] = field(default_factory=list)  # prompts, in any form that training reads; replies are references
    metrics: list[str] = field(default_factory=list)  # such as exact_match,rouge; docs/evaluation.md lists them
    prompt: str | None = None  # one prompt, in place of --data; with neither, a chat
    system_prompt: str | None = None  # the system message for --prompt or the chat
    output_file: str | None = None  # JSON lines to write; with only --metrics beside it, the file to score again
    overwrite_output_file: bool = False  # replace it if it exists
    max_predict_samples: int | None = None  # use only the first N prompts of --data
    max_new_tokens: int | None = None  # (default: 256, or the reply length that a diffusion model was trained with)
    temperature: float | None = None  # 0 is greedy (default: 0, or 1 with --top_p or --top_k)
    top_p: float | None = None  # sample from the likeliest tokens that hold this much probability
    top_k: int | None = None  # causal and masked models: sample from this many tokens
    num_beams: int = 1  # causal models: the width of a beam search
    stop_strings: list[str] = field(default_factory=list)  # end a completion before any of these
    batch_size: int = 8  # prompts of --data at a time, in each process
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto: fp32 on CPU; on a GPU bf16, or else fp16
    tools: str | None = None  # a JSON file of the tools that the model may call

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_predict_samples", "max_new_tokens", "top_k", "num_beams", "batch_size")
        self.at_least(0, "temperature")
        filtered, counted = self.changed("top_p", "top_k"), self.changed("num_inference_diffusion_steps")
        chat = not (self.has_input or self.rescores)
        if self.rescores:
            useful = ["output_file", "cache_dir", "token", "allow_pickle", *_own_flags(MetricArguments)]
            if needs_tokenizer(self.metrics):
                useful += [name for name in _own_flags(ModelArguments) if name != "load_in_4bit"]
                if not (self.model or self.tokenizer_name or self.vocab_file):
                    raise UserError("repetition and zipf count tokens. Give the --model that wrote the file.")
            if unused := self.changed(*(item.name for item in fields(self) if item.name not in useful)):
                raise UserError(f"{unused[0]} does nothing when a file is scored again. To generate, give --data.")
        reading = [name for name in _own_flags(RecordArguments) if name not in _RENDERING]
        if not self.data and (unused := self.changed(*reading, "max_predict_samples", "batch_size")):
            raise UserError(f"{unused[0]} needs --data.")
        for wrong, message in [
            (not self.model and not self.rescores, "Give --model: a Hub name or a folder."),
            (self.data and self.prompt is not None, "Give either --prompt or --data."),
            (self.data and self.system_prompt is not None, "--data has its own system messages; see --system_column."),
            (chat and (self.output_file or self.metrics), "--output_file and --metrics need --data or --prompt."),
            (self.overwrite_output_file and not self.output_file, "--overwrite_output_file needs --output_file."),
            (self.top_p is not None and not 0 < self.top_p <= 1, "--top_p must be above 0 and at most 1."),
            (filtered and self.temperature == 0, "--temperature 0 is greedy, so --top_p and --top_k would do nothing."),
            (self.num_beams > 1 and (filtered or self.temperature), "Give either --num_beams or sampling flags."),
            (counted and self.changed("confidence_threshold"), "--confidence_threshold sets the count of steps."),
            ("" in self.stop_strings, "--stop_strings can't hold an empty string."),
        ]:
            if wrong:
                raise UserError(message)
        if self.temperature is None and filtered:
            self.temperature = 1.0

    @property
    def has_input(self) -> bool:
        return bool(self.data) or self.prompt is not None

    @property
    def rescores(self) -> bool:
        return bool(self.output_file and self.metrics) and not self.has_input


_RENDERING = ("template", "source_prefix", "max_source_length", "split_special_tokens")  # these need no --data


def _own_flags(cls: type) -> list[str]:
    return list(inspect.get_annotations(cls))


if __name__ == "__main__":
    cli.start(Args)

import datetime
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import PreTrainedTokenizerBase

import decoding
import metrics
import models
import outputs
import parallel
import sampler
import templates
import terminal
import unmasking
import vocabulary
from outputs import Record, Scores
from prompts import Prompt, load_prompts, prompt_tokenizer, read_tools, render_prompt, stop_token_ids
from shapes import Message

__all__ = ["Args", "main", "next_token_probabilities"]

# (prompts, their places in the whole input, diffusion steps, what shows the text so far) -> completions
_Writer = Callable[[list[Prompt], list[int], int | None, terminal.Show | None], list[str]]
_SUGGESTIONS = ("temperature", "top_p", "top_k", "num_beams", "repetition_penalty", "no_repeat_ngram_size")


def next_token_probabilities(logits: torch.Tensor, args: Args) -> torch.Tensor:
    """Logits (rows, vocabulary) to the distributions that its next tokens are drawn from."""
    logits = logits - logits.amax(-1, keepdim=True)  # so that a tiny temperature can't overflow
    logits = logits / max(args.temperature or 0, 1e-30)
    if args.top_k:
        kth_best = logits.topk(min(args.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < kth_best, -torch.inf)
    if args.top_p and args.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        beyond = ranked.cumsum(-1) - ranked >= args.top_p  # the likelier tokens hold enough without it
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits.softmax(-1)


def _load_causal(args: Args, tokenizer: PreTrainedTokenizerBase, device: torch.device, dtype: torch.dtype) -> _Writer:
    if unused := args.changed(*_own_flags(SamplerArguments), *_own_flags(UnmaskingArguments)):
        raise UserError(f"{unused[0]} is for diffusion models, and {args.model} is a causal one.")
    decoding.check_causal(vocabulary.load_config(args), f"--model {args.model}")
    model = models.load_for_inference(args, device, dtype)
    defaults = model.generation_config.to_diff_dict()
    ignored = [f"{key}={defaults[key]}" for key in _SUGGESTIONS if key in defaults]
    if ignored and not args.changed("temperature", "num_beams"):
        cli.notice(f"Decoding is greedy, as the flags say. The model's own defaults are unused: {', '.join(ignored)}.")
    ends = stop_token_ids(args, tokenizer)
    sampling = functools.partial(next_token_probabilities, args=args) if args.temperature else None

    def write(prompts: list[Prompt], places: list[int], _: int | None, show: terminal.Show | None) -> list[str]:
        with terminal.progress_bar(len(prompts)) as bar:
            return decoding.complete(
                model,
                tokenizer,
                [prompt.input_ids for prompt in prompts],
                max_new_tokens=args.max_new_tokens or 256,
                batch_size=args.batch_size,
                probabilities=sampling,  # without it, greedy or beam search
                num_beams=args.num_beams,
                seed=args.seed,
                indices=places,
                stop_token_ids=ends,
                stop_strings=args.stop_strings,
                on_text=show if args.num_beams == 1 else None,
                on_batch=bar.update,
            )

    return write


def _load_simplex(args: Args, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype) -> _Writer:
    if unused := args.changed("top_k", "num_beams", *_own_flags(UnmaskingArguments)):
        raise UserError(f"{unused[0]} is not for {args.model}, which is a simplex diffusion model.")
    loaded = sampler.load_sampler(args, tokenizer, parallel.pick_device(float64=True), dtype)
    complete = functools.partial(sampler.complete, loaded, temperature=args.temperature or 0.0, top_p=args.top_p)
    return _in_batches(args, complete)


def _load_masked(args: Args, tokenizer: PreTrainedTokenizerBase, device: torch.device, dtype: torch.dtype) -> _Writer:
    guidance = {*_own_flags(SamplerArguments)} - {"num_inference_diffusion_steps", "gap_marker"}
    if unused := args.changed("num_beams", *sorted(guidance)):
        raise UserError(f"{unused[0]} is not for {args.model}, which is a masked diffusion model.")
    model = models.load_for_inference(args, device, dtype)
    ends = stop_token_ids(args, tokenizer)
    sampling = functools.partial(next_token_probabilities, args=args) if args.temperature else None
    return _in_batches(args, unmasking.Sampler(model, tokenizer, ends, args, args.gap_marker, sampling).complete)


def _in_batches(args: Args, complete: Callable[..., list[str]]) -> _Writer:
    """For either kind of diffusion."""

    def write(prompts: list[Prompt], places: list[int], steps: int | None, show: terminal.Show | None) -> list[str]:
        texts: dict[int, str] = {}
        # The longest first, so that a prompt that doesn't fit shows at once.
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row].input_ids))
        with terminal.progress_bar(len(prompts)) as bar:
            for start in range(0, len(order), args.batch_size):
                rows = order[start : start + args.batch_size]
                batch = complete(
                    [prompts[row] for row in rows],
                    steps or 1,  # there is none with --confidence_threshold
                    seeds=[(args.seed << 32) + places[row] for row in rows],
                    max_new_tokens=args.max_new_tokens,
                    batch_size=args.batch_size,
                    watch=terminal.draw_draft if show and sys.stdout.isatty() else None,
                )
                texts.update(zip(rows, batch, strict=True))
                bar.update(len(rows))
        return [decoding.before_stop(texts[row], args.stop_strings) for row in range(len(prompts))]

    return write


def _render(
    args: Args, tokenizer: PreTrainedTokenizerBase, tools: templates.Tools, history: list[Message], text: str
) -> Prompt:
    system = [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]
    messages = [*system, *history, {"role": "user", "content": text}]
    # A lone text goes as a string, which a model that was trained on plain text continues.
    return render_prompt(args, tokenizer, messages if len(messages) > 1 else text, tools)


def _answer(write: _Writer, prompt: Prompt, place: int, steps: int | None) -> str:
    """Complete one prompt, printing the text as it comes."""
    return terminal.stream(lambda show: write([prompt], [place], steps, show)[0])


def _chat(
    args: Args, tokenizer: PreTrainedTokenizerBase, tools: templates.Tools, write: _Writer, steps: int | None
) -> None:
    render = functools.partial(_render, args, tokenizer, tools)
    as_message = render_prompt(args, tokenizer, [{"role": "user", "content": "?"}])
    remembers = tools or args.system_prompt is not None or render([], "?") == as_message
    if not remembers:
        cli.notice("This model continues plain text, so each line stands alone. --template makes it a conversation.")
    history: list[Message] = []
    for turn, text in enumerate(terminal.chat_lines()):
        if text.strip() == "/new":
            history = []
        elif text.strip():
            try:
                reply = _answer(write, render(history, text), turn, steps)
                thought, answer = templates.own_template(tokenizer).split_reply(reply)
                if remembers:
                    history.append({"role": "user", "content": text})
                    history.append({"role": "assistant", "content": answer.strip(), "reasoning_content": thought})
            except KeyboardInterrupt:
                print("\n[stopped, and left out of the conversation]")
            except UserError as error:
                if not (history and sys.stdin.isatty()):
                    raise
                cli.notice(f"{error} /new starts a new conversation.")


def _share(write: _Writer, prompts: list[Prompt], steps: int | None) -> list[str]:
    """Each process completes every nth prompt, and all get all the completions, in input order."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    places = list(range(rank, len(prompts), world))
    mine = write([prompts[place] for place in places], places, steps, None)
    parts = [mine] * world
    if world > 1:
        dist.all_gather_object(parts, mine)
    return [parts[place % world][place // world] for place in range(len(prompts))]


def _generate(args: Args, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> tuple[list[Record], Scores]:
    """The output file's records, and the seconds that each number of diffusion steps took. A chat leaves none."""
    config = vocabulary.load_config(args)
    simplex, masked = sampler.is_diffusion(config), MaskedSettings.read(config)
    counted = simplex or (masked and args.confidence_threshold is None)
    counts: list[int | None] = list(dict.fromkeys(args.num_inference_diffusion_steps)) if counted else [None]
    tools = [] if args.tools is None else read_tools(args.tools)
    prompts = [] if args.prompt is None else [_render(args, tokenizer, tools, [], args.prompt)]
    if args.data:
        prompts = load_prompts(args, tokenizer, tools)[: args.max_predict_samples]
    elif not prompts and len(counts) > 1:
        raise UserError("A chat takes one value of --num_inference_diffusion_steps.")
    metrics.check_metrics(args.metrics, all(prompt.references for prompt in prompts))
    dtype = parallel.pick_dtype(args.precision, device)
    if simplex:
        write = _load_simplex(args, tokenizer, dtype)
    else:
        write = (_load_masked if masked else _load_causal)(args, tokenizer, device, dtype)
    if not args.has_input:
        _chat(args, tokenizer, tools, write, counts[0])
        return [], {}

    texts, times = {}, {}
    for steps in counts:
        started = time.perf_counter()
        if not args.data and len(counts) > 1:
            print(f"[{steps} step(s)]")
        texts[steps] = _share(write, prompts, steps) if args.data else [_answer(write, prompts[0], 0, steps)]
        times[steps] = {"seconds": time.perf_counter() - started}

    records, reader = [], templates.own_template(tokenizer)
    for place, prompt in enumerate(prompts):
        for steps in counts:
            thought, answer = reader.split_reply(texts[steps][place])  # only the answer is scored
            optional = {"reasoning": thought, "references": prompt.references, "diffusion_steps": steps}
            records.append({"prompt": prompt.text, "completion": answer} | {k: v for k, v in optional.items() if v})
    return records, times


def _print_records(records: list[Record], with_steps: bool) -> None:
    for record in records:
        steps = f"[{record['diffusion_steps']} step(s)] " if with_steps else ""
        thought = f"[reasoning: {record['reasoning']}]\n" if "reasoning" in record else ""
        print(terminal.printable(f"> {record['prompt']}\n{steps}{thought}{record['completion']}\n"))


def _score(
    args: Args, records: list[Record], tokenizer: PreTrainedTokenizerBase | None, device: torch.device
) -> Scores:
    scores = {}
    for steps in dict.fromkeys(record.get("diffusion_steps") for record in records):
        chosen = [record for record in records if record.get("diffusion_steps") == steps]
        prompts = [record["prompt"] for record in chosen]
        texts = [record["completion"] for record in chosen]
        references = [record.get("references", []) for record in chosen]
        scores[steps] = metrics.score(args.metrics, prompts, texts, references, tokenizer, args, device)
    return scores


def main(args: Args) -> dict[str, float]:
    """Returns the scores, with `seconds`. With several counts of diffusion steps, a key is such as rouge1/10."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    path = Path(args.output_file) if args.output_file else None
    device = parallel.pick_device()
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if several and not args.data:
        raise UserError("Several processes need --data to share. Run this with plain python.")
    times: Scores = {}
    if path and args.rescores:
        records = outputs.read_records(path)
        tokenizer = vocabulary.load_tokenizer(args) if needs_tokenizer(args.metrics) else None
    else:
        if path:
            outputs.check_output(path, args, args.overwrite_output_file)
        tokenizer = prompt_tokenizer(args, vocabulary.load_tokenizer(args))
        if several:  # only text is exchanged, at the end, and one process may finish long before another
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        records, times = _generate(args, tokenizer, device)
        if several:
            dist.destroy_process_group()
        if os.environ.get("RANK", "0") != "0":  # the first process writes and scores
            return {}
        if path:
            outputs.write_records(path, records)  # before scoring, which may fail
        elif args.data:
            _print_records(records, with_steps=len(times) > 1)

    scores = {steps: times.get(steps, {}) | row for steps, row in _score(args, records, tokenizer, device).items()}
    if args.metrics or len(scores) > 1:
        print(outputs.table(scores))
        if path:
            outputs.save_scores(path, scores)
    if len(scores) == 1:
        return next(iter(scores.values()))
    return {f"{name}/{steps}": value for steps, row in scores.items() for name, value in row.items()}


if __name__ == "__main__":
    cli.run(main, Args)
