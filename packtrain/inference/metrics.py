"""Scores for generated text. Libraries are imported on use, so that --help stays quick."""

import ast
import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, TypedDict

from packtrain import console
from packtrain.flags.run import (
    REFERENCE_METRICS,
    MetricArguments,
    ModelArguments,
    check_metric_names,
    score_names,
)
from packtrain.flags.specs import Access, ModelSource

if TYPE_CHECKING:
    import numpy as np
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_LIBRARIES = {
    "rouge": "rouge_score.rouge_scorer",
    "bleu": "sacrebleu",
    "mauve": "mauve",
    "binary_f1": "sklearn.metrics",
    "matthews": "sklearn.metrics",
    "pearson": "scipy.stats",
    "spearman": "scipy.stats",
}
_POSITIVE = ("1", "true", "yes", "positive", "acceptable", "equivalent", "duplicate", "entailment")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_Pairs = list[tuple[str, list[str]]]  # a completion and its references
# A frozen model, and its context length.
_Judge = tuple["PreTrainedModel", "PreTrainedTokenizerBase", int]


class Score(float):
    """A score, with the count of completions that it is over. A mean also has each one's value, and its error."""

    count: int
    each: Sequence[float] = ()  # NaN where it does not apply
    stderr: float | None = None

    @classmethod
    def mean(cls, values: Iterable[float]) -> "Score":
        each = [float(value) for value in values]
        known = [value for value in each if not math.isnan(value)]
        mean = cls(statistics.fmean(known or [math.nan]))
        mean.each, mean.count = each, len(known)
        mean.stderr = math.hypot(*(x - mean for x in known)) / (
            math.sqrt(math.perm(len(known), 2)) or math.nan
        )
        return mean

    @classmethod
    def over(cls, count: int, value: float) -> "Score":
        score = cls(value)
        score.count = count
        return score


def check_metrics(names: Sequence[str], has_references: bool, *, flag: str = "--metrics") -> None:
    """Refuse, before any time is spent, a metric that is unknown, not installed or without its references."""
    check_metric_names(names)
    for name in names:
        if name in REFERENCE_METRICS and not has_references:
            raise console.UserError(
                f"{flag} {name} needs a reference for every prompt. See --response_column."
            )
        if name in _LIBRARIES:
            console.require(_LIBRARIES[name], "eval")


def greater_is_better(name: str) -> bool:
    return not any(
        word in name.split("/")[0]
        for word in ("loss", "divergence", "perplexity", "repetition", "zipf")
    )


def needs_tokenizer(names: Sequence[str]) -> bool:
    return "repetition" in names or "zipf" in names


def score(
    names: Sequence[str],
    prompts: list[str],
    completions: list[str],
    references: list[list[str]],
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    judges: MetricArguments | None = None,
    device: "torch.device | str" = "cpu",
) -> dict[str, Score]:
    """The named metrics of the completions. A score that these texts leave undefined is NaN."""
    check_metrics(names, all(references))
    tokens = []
    if needs_tokenizer(names):
        if tokenizer is None:
            raise ValueError("repetition and zipf count tokens, so they need a tokenizer")
        tokens = tokenizer(completions, add_special_tokens=False)["input_ids"]
    judges = judges or MetricArguments()
    pairs = list(zip(completions, references, strict=True))
    prose = [
        (_as_prose(text), [_as_prose(answer) for answer in answers]) for text, answers in pairs
    ]
    judge, mean = functools.partial(_judge, judges=judges, device=device), Score.mean
    compute: dict[str, Callable[[], Sequence[float]]] = {
        "exact_match": lambda: [
            mean(_words(text) in map(_words, answers) for text, answers in prose)
        ],
        "f1": lambda: [
            mean(max(_overlap(text, answer) for answer in answers) for text, answers in prose)
        ],
        "final_number": lambda: [
            mean(_final_number(text) in _numbers(answers) for text, answers in pairs)
        ],
        "tool_call": lambda: [mean(_same_calls(text, answers) for text, answers in pairs)],
        "rouge": lambda: _rouge(prose),
        "bleu": lambda: [_bleu(completions, references)],
        "accuracy": lambda: [
            mean(text == answer for text, answer in zip(*_labels(prose), strict=True))
        ],
        "binary_f1": lambda: [_binary_f1(*_labels(prose))],
        "matthews": lambda: [_matthews(*_labels(prose))],
        "pearson": lambda: [_correlation("pearsonr", pairs)],
        "spearman": lambda: [_correlation("spearmanr", pairs)],
        "mauve": lambda: [_mauve(prompts, pairs, judge("mauve_model"))],
        "perplexity": lambda: _perplexity(prompts, completions, judge("autoregressive_eval_model")),
        "dist": lambda: [
            mean(_distinct(text.split(), n) for text in completions) for n in range(1, 5)
        ],
        "repetition": lambda: [mean(map(_ends_in_a_loop, tokens))],
        "zipf": lambda: [_zipf(tokens)],
    }
    values = zip(
        score_names(names), (value for name in names for value in compute[name]()), strict=True
    )
    return {
        key: value if isinstance(value, Score) else Score.over(len(pairs), value)
        for key, value in values
    }


def by_prompt(scores: dict[str, Score], prompts: Sequence[int]) -> dict[str, Score]:
    """For several completions of each prompt: errors that count prompts, and pass@k, the expected best of k."""
    passing = {}
    for key, found in scores.items() if len(set(prompts)) < len(prompts) else ():
        pairs = sorted(
            pair for pair in zip(prompts, found.each, strict=False) if not math.isnan(pair[1])
        )
        groups = [
            [value for _, value in group]
            for _, group in itertools.groupby(pairs, key=lambda pair: pair[0])
        ]
        found.stderr = Score.mean(map(statistics.fmean, groups)).stderr if groups else None
        size = min(map(len, groups), default=0) * greater_is_better(key)
        for k in (k for k in range(1, size + 1) if k == size or k.bit_count() == 1):
            # The i-th worst is the best of k if the other k - 1 are among the i below it.
            best = (
                sum(x * (math.comb(i, k - 1) / math.comb(len(g), k)) for i, x in enumerate(g))
                for g in groups
            )
            passing[f"{key}_pass@{k}"] = Score.mean(best)
    return scores | passing


# ---------------------------------------------------------------- tool calls

# A call's name where it stands outside JSON, as in Qwen 3.5, GLM, Gemma 4, Mistral, gpt-oss and DeepSeek.
_CALLED = re.compile(
    r'(?:<function=|invoke name="|<tool_call>|<\|tool_call>call:|\[TOOL_CALLS\]|to=functions\.'
    r"|<.tool▁call▁begin.>(?:function<.tool▁sep.>)?)([\w.-]+)"
)
_TAGGED = re.compile(
    r'(?:parameter=|parameter name="|<arg_key>)([^"<>]+).*?>(?:\s*<arg_value>)?\n?(.*?)\n?'
    r"</[^<>]*(?:parameter|arg_value)>",
    re.DOTALL,
)
_IN_PYTHON = re.compile(
    r"(?:<function_calls>|<\|tool_call_start\|>)(.*?)(?:</function_calls>|<\|tool_call_end|$)", re.S
)
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, object]


def tool_calls(text: str) -> list[ToolCall]:
    """The calls in a reply, in any of the forms that chat templates write. One that is malformed is no call."""
    found: list[tuple[object, object]] = []
    if parts := _CALLED.split(text)[1:]:
        found = list(zip(parts[::2], map(_arguments, parts[1::2]), strict=True))
    elif code := _IN_PYTHON.search(text):
        with contextlib.suppress(*_UNREADABLE):
            nodes = list(ast.walk(ast.parse(code[1].strip())))
            # Some write their values as JSON.
            for name in (node for node in nodes if isinstance(node, ast.Name)):
                name.id = {"true": "True", "false": "False", "null": "None"}.get(name.id, name.id)
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            keywords = [
                {key.arg: _value(ast.unparse(key.value)) for key in call.keywords} for call in calls
            ]
            found = [
                (ast.unparse(call.func), own)
                for call, own in zip(calls, keywords, strict=True)
                if not call.args
            ]
    for call in () if found else _objects(text):
        call = inner if isinstance(inner := call.get("function"), dict) else call
        given = next(
            (call[key] for key in ("arguments", "parameters", "args") if key in call), None
        )
        found.append(
            (
                call.get("name", call.get("tool_name")),
                _value(given) if isinstance(given, str) else given,
            )
        )
    return [
        ToolCall(name=name, arguments=x)
        for name, x in found
        if isinstance(name, str) and isinstance(x, dict)
    ]


def _arguments(text: str) -> dict[str, object] | None:
    """From what follows a call's name: tags, or an object."""
    if (tagged := _TAGGED.findall(text)) or "{" not in text:
        return {key: _value(value) for key, value in tagged}
    if not re.match(r'[^{]*\{\s*"', text):  # Gemma's keys are bare, and its quote is a token
        parts = enumerate(text.split('<|"|>'))
        text = "".join(
            json.dumps(x) if i % 2 else re.sub(r"([^\s,:{]+):", r'"\1":', x) for i, x in parts
        )
    return next(_objects(text), None)


def _objects(text: str) -> Iterator[dict[str, object]]:
    """The JSON objects in a text, up to the first that is broken."""
    end = 0
    with contextlib.suppress(*_UNREADABLE):
        while start := re.compile(r'\{\s*["}]').search(text, end):
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            yield value


def _value(text: str) -> object:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_UNREADABLE):
            return json.loads(json.dumps(read(text)))
    return text


def _call_digests(text: str) -> list[str]:
    """Equal for equal values: the order of calls and of keys is nothing, and 2.0 is 2."""
    calls = json.loads(json.dumps(tool_calls(text)), parse_int=Decimal, parse_float=Decimal)
    texts = (
        json.dumps(
            call, sort_keys=True, default=lambda number: {"": str(number.as_integer_ratio())}
        )
        for call in calls
    )
    return sorted(hashlib.sha256(text.encode()).hexdigest() for text in texts)


def _same_calls(text: str, answers: list[str]) -> float:
    expected = [calls for calls in map(_call_digests, answers) if calls]
    return _call_digests(text) in expected if expected else math.nan


def _as_prose(text: str) -> str:
    """A reply with calls becomes two words for each, which no normalization can confuse with another call's."""
    return " ".join(f"{digest[:32]} {digest[32:]}" for digest in _call_digests(text)) or text


# ---------------------------------------------------------------- text


def _words(text: str) -> list[str]:
    """SQuAD's normalization, except that it never empties a text: the option "A" is an answer."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split() or bare.split() or text.split()


def _overlap(text: str, answer: str) -> float:
    ours, theirs = Counter(_words(text)), Counter(_words(answer))
    return 1.0 if ours == theirs else 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _final_number(text: str) -> Decimal | None:
    """The number after GSM8K's ####, else the last one."""
    marked = re.search(rf"####[\s$]*({_NUMBER.pattern})", text.replace("\u2212", "-"))
    found = [marked[1]] if marked else _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _numbers(answers: list[str]) -> list[Decimal]:
    if numbers := [number for number in map(_final_number, answers) if number is not None]:
        return numbers
    raise console.UserError(
        f"The metric needs a number in the reference {answers[0][:60]!r}. See --response_column."
    )


def _rouge(pairs: _Pairs) -> list[Score]:
    def lines(text: str) -> str:  # ROUGE-Lsum reads one sentence a line
        return re.sub(r"(?<=[.!?]) +", "\n", text)

    keys = score_names(["rouge"])
    scorer = console.require(_LIBRARIES["rouge"], "eval").RougeScorer(keys, use_stemmer=True)
    best = [
        scorer.score_multi([lines(answer) for answer in answers], lines(text))
        for text, answers in pairs
    ]
    return [Score.mean(scores[key].fmeasure for scores in best) for key in keys]


def _bleu(completions: list[str], references: list[list[str]]) -> float:
    # sacreBLEU takes one stream per reference, with None where an input has fewer.
    return (
        console.require("sacrebleu", "eval")
        .corpus_bleu(completions, list(itertools.zip_longest(*references)))
        .score
    )


def _labels(pairs: _Pairs) -> tuple[list[str], list[str]]:
    """Predicted and true labels. Of several references, the one that was predicted counts."""
    predicted = [text.strip().lower() for text, _ in pairs]
    allowed = [[answer.strip().lower() for answer in answers] for _, answers in pairs]
    true = [
        label if label in row else row[0] for label, row in zip(predicted, allowed, strict=True)
    ]
    # GLUE's rule: a text that is neither label counts as the wrong one
    if len(classes := set(true)) == 2:
        predicted = [
            p if p in classes else min(classes - {t}) for p, t in zip(predicted, true, strict=True)
        ]
    return predicted, true


def _binary_f1(predicted: list[str], true: list[str]) -> float:
    positive = set(true).intersection(_POSITIVE)
    if len(set(true)) > 2 or len(positive) != 1:
        raise console.UserError(
            f"--metrics binary_f1 needs two labels in the references, one of {', '.join(_POSITIVE)}."
        )
    f1_score = console.require("sklearn.metrics", "eval").f1_score
    return f1_score(
        [label in positive for label in true], [label in positive for label in predicted]
    )


def _matthews(predicted: list[str], true: list[str]) -> float:
    classes = set(true)
    # One class for all that is no label.
    predicted = [label if label in classes else "\n" for label in predicted]
    return console.require("sklearn.metrics", "eval").matthews_corrcoef(true, predicted)


def _correlation(function: str, pairs: _Pairs) -> float:
    numbers = [_final_number(text) for text, _ in pairs]
    if None in numbers:
        console.notice(
            f"{numbers.count(None)} of {len(numbers)} completions hold no number, and count as -1."
        )
    predicted = [-1.0 if number is None else float(number) for number in numbers]
    true = [statistics.fmean(map(float, _numbers(answers))) for _, answers in pairs]
    if len(set(predicted)) < 2 or len(set(true)) < 2:
        return math.nan
    return getattr(console.require("scipy.stats", "eval"), function)(true, predicted)[0]


def _distinct(words: list[str], n: int) -> float:
    return len({tuple(words[start : start + n]) for start in range(len(words) - n + 1)}) / (
        len(words) or math.nan
    )


def _ends_in_a_loop(tokens: list[int]) -> bool:
    """Whether the most-repeated closing block recurs and has 3 tokens or more, or occurs over 50 times."""

    def repeats(size: int) -> int:
        count = 1
        while (
            size * (count + 1) <= len(tokens)
            and tokens[-size * (count + 1) : -size * count] == tokens[-size:]
        ):
            count += 1
        return count

    size = max(range(1, 91), key=repeats)
    return repeats(size) > (1 if size >= 3 else 50)


def _zipf(tokens: list[list[int]]) -> float:
    counts = [
        math.log(count)
        for _, count in Counter(token for text in tokens for token in text).most_common(5000)
    ]
    ranks = [math.log(rank + 1) for rank in range(len(counts))]
    return -statistics.linear_regression(ranks, counts).slope if len(counts) > 1 else math.nan


def _judge(flag: str, judges: MetricArguments, device: "torch.device | str") -> _Judge:
    """The model that a flag names."""
    import torch

    from packtrain.inference import decoding, sampling
    from packtrain.model import configs, loading, tokenization

    access = Access()
    if isinstance(judges, ModelArguments):  # trust in --model's code does not extend to a judge's
        access = Access(
            cache_dir=judges.cache_dir, token=judges.token, allow_pickle=judges.allow_pickle
        )
    source = ModelSource(name=getattr(judges, flag), access=access)
    try:
        decoding.check_causal(configs.load_config(source), source.name)
        model, tokenizer = (
            loading.load_for_inference(source, device, torch.float32),
            tokenization.load_tokenizer(source),
        )
    except console.UserError as error:
        raise console.UserError(f"--{flag} can't be used: {error}") from error
    return model, tokenizer, sampling.context_length(model.config) or 2048


def _perplexity(prompts: list[str], completions: list[str], judge: _Judge) -> list[float]:
    """exp((NLL(prompt + completion) - NLL(prompt)) / added tokens): averaged over texts, and pooled."""
    import torch

    model, tokenizer, limit = judge

    def surprise(text: str) -> torch.Tensor:  # (tokens,)
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = torch.tensor(
            [first, *tokenizer.encode(text, add_special_tokens=False, verbose=False)]
        ).to(model.device)
        losses = torch.zeros(0)
        # Past the judge's context, in windows that overlap by half.
        while len(losses) < len(ids) - 1:
            start = max(len(losses) - limit // 2, 0)
            window = ids[start : start + limit]
            fresh = torch.nn.functional.cross_entropy(
                model(window[None]).logits[0, :-1], window[1:], reduction="none"
            )
            losses = torch.cat([losses, fresh[len(losses) - start :].cpu()])
        return losses.double()

    texts = [
        (surprise(prompt), surprise(prompt + text))
        for prompt, text in zip(prompts, completions, strict=True)
    ]
    added = [(whole.sum() - lead.sum(), len(whole) - len(lead)) for lead, whole in texts]
    nll, count = torch.tensor(added, dtype=torch.float64).reshape(-1, 2).T
    # Some completions add no token.
    mean = Score.mean((nll / count).exp().where(count > 0, torch.nan).tolist())
    return [
        mean,
        Score.over(mean.count, (nll[count > 0].sum() / count[count > 0].sum()).exp().item()),
    ]


def _mauve(prompts: list[str], pairs: _Pairs, judge: _Judge) -> float:
    """Each text, with its prompt, is the last hidden state of its first 1,024 tokens, as in the mauve package."""
    import torch

    model, tokenizer, limit = judge

    def features(texts: Iterable[str]) -> "np.ndarray":
        rows = tokenizer(list(texts), truncation=True, max_length=min(limit, 1024))["input_ids"]
        batches = (
            torch.tensor([row or [tokenizer.eos_token_id]], device=model.device) for row in rows
        )
        return (
            torch.stack([model.base_model(ids).last_hidden_state[0, -1].clone() for ids in batches])
            .cpu()
            .numpy()
        )

    ours = features(prompt + text for prompt, (text, _) in zip(prompts, pairs, strict=True))
    theirs = features(
        prompt + answers[0] for prompt, (_, answers) in zip(prompts, pairs, strict=True)
    )
    return console.require("mauve", "eval").compute_mauve(p_features=theirs, q_features=ours).mauve
