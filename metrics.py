"""Scores for generated text. Libraries are imported on use, so that --help stays quick."""

import functools
import math
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

import cli
from arguments import REFERENCE_METRICS, MetricArguments, ModelArguments, check_metric_names, score_names

if TYPE_CHECKING:
    import numpy as np
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["MetricArguments", "check_metrics", "greater_is_better", "needs_tokenizer", "score", "score_names"]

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
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def check_metrics(names: Sequence[str], has_references: bool) -> None:
    """Refuse, before any time is spent, a metric that is unknown, not installed or without its references."""
    check_metric_names(names)
    for name in names:
        if name in REFERENCE_METRICS and not has_references:
            raise cli.UserError(f"--metrics {name} needs a reference for every prompt. See --response_column.")
        if name in _LIBRARIES:
            cli.require(_LIBRARIES[name], "eval")


def greater_is_better(name: str) -> bool:
    return not any(word in name.split("/")[0] for word in ("loss", "perplexity", "repetition", "zipf"))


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
) -> dict[str, float]:
    """The named metrics of the completions. A score that these texts leave undefined is NaN."""
    check_metrics(names, all(references))
    judges = judges or MetricArguments()
    pairs = list(zip(completions, references, strict=True))
    tokens = []
    if needs_tokenizer(names):
        if tokenizer is None:
            raise ValueError("repetition and zipf count tokens, so they need a tokenizer")
        tokens = tokenizer(completions, add_special_tokens=False)["input_ids"]
    judge = functools.partial(_judge, judges=judges, device=device)
    compute: dict[str, Callable[[], list[float]]] = {
        "exact_match": lambda: [_mean(_words(text) in map(_words, answers) for text, answers in pairs)],
        "f1": lambda: [_mean(max(_overlap(text, answer) for answer in answers) for text, answers in pairs)],
        "final_number": lambda: [_mean(_final_number(text) in _numbers(answers) for text, answers in pairs)],
        "rouge": lambda: _rouge(pairs),
        "bleu": lambda: [_bleu(completions, references)],
        "accuracy": lambda: [_mean(text == answer for text, answer in zip(*_labels(pairs), strict=True))],
        "binary_f1": lambda: [_binary_f1(*_labels(pairs))],
        "matthews": lambda: [_matthews(*_labels(pairs))],
        "pearson": lambda: [_correlation("pearsonr", pairs)],
        "spearman": lambda: [_correlation("spearmanr", pairs)],
        "mauve": lambda: [_mauve(prompts, pairs, *judge("mauve_model", judges.mauve_model))],
        "perplexity": lambda: _perplexity(
            prompts, completions, *judge("autoregressive_eval_model", judges.autoregressive_eval_model)
        ),
        "dist": lambda: [
            _mean(_distinct(text.split(), n) for text in completions if text.split()) for n in range(1, 5)
        ],
        "repetition": lambda: [_mean(map(_ends_in_a_loop, tokens))],
        "zipf": lambda: [_zipf(tokens)],
    }
    values = [float(value) for name in names for value in compute[name]()]
    return dict(zip(score_names(names), values, strict=True))


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


_Pairs = list[tuple[str, list[str]]]  # a completion and its references


def _words(text: str) -> list[str]:
    """SQuAD's normalisation, except that it never empties a text: the option "A" is an answer."""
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
    raise cli.UserError(f"--metrics needs a number in the reference {answers[0][:60]!r}. See --response_column.")


def _rouge(pairs: _Pairs) -> list[float]:
    def lines(text: str) -> str:  # ROUGE-Lsum reads one sentence a line
        return re.sub(r"(?<=[.!?]) +", "\n", text)

    keys = score_names(["rouge"])
    scorer = cli.require(_LIBRARIES["rouge"], "eval").RougeScorer(keys, use_stemmer=True)
    best = [scorer.score_multi([lines(answer) for answer in answers], lines(text)) for text, answers in pairs]
    return [_mean(scores[key].fmeasure for scores in best) for key in keys]


def _bleu(completions: list[str], references: list[list[str]]) -> float:
    # sacreBLEU takes one stream per reference, with None where an input has fewer.
    streams = [[row[n] if n < len(row) else None for row in references] for n in range(max(map(len, references)))]
    return cli.require("sacrebleu", "eval").corpus_bleu(completions, streams).score


def _labels(pairs: _Pairs) -> tuple[list[str], list[str]]:
    """Predicted and true labels. Of several references, the one that was predicted counts."""
    predicted = [text.strip().lower() for text, _ in pairs]
    allowed = [[answer.strip().lower() for answer in answers] for _, answers in pairs]
    true = [label if label in row else row[0] for label, row in zip(predicted, allowed, strict=True)]
    if len(classes := set(true)) == 2:  # GLUE's rule: a text that is neither label counts as the wrong one
        predicted = [p if p in classes else min(classes - {t}) for p, t in zip(predicted, true, strict=True)]
    return predicted, true


def _binary_f1(predicted: list[str], true: list[str]) -> float:
    positive = set(true).intersection(_POSITIVE)
    if len(set(true)) > 2 or len(positive) != 1:
        raise cli.UserError(f"--metrics binary_f1 needs two labels in the references, one of {', '.join(_POSITIVE)}.")
    f1_score = cli.require("sklearn.metrics", "eval").f1_score
    return f1_score([label in positive for label in true], [label in positive for label in predicted])


def _matthews(predicted: list[str], true: list[str]) -> float:
    classes = set(true)
    predicted = [label if label in classes else "\n" for label in predicted]  # one class for all that is no label
    return cli.require("sklearn.metrics", "eval").matthews_corrcoef(true, predicted)


def _correlation(function: str, pairs: _Pairs) -> float:
    numbers = [_final_number(text) for text, _ in pairs]
    if None in numbers:
        cli.notice(f"{numbers.count(None)} completion(s) hold no number, and count as -1 in the correlation.")
    predicted = [-1.0 if number is None else float(number) for number in numbers]
    true = [_mean(map(float, _numbers(answers))) for _, answers in pairs]
    if len(set(predicted)) < 2 or len(set(true)) < 2:
        return math.nan
    return getattr(cli.require("scipy.stats", "eval"), function)(true, predicted)[0]


def _distinct(words: list[str], n: int) -> float:
    return len({tuple(words[start : start + n]) for start in range(len(words) - n + 1)}) / len(words)


def _ends_in_a_loop(tokens: list[int]) -> bool:
    """Whether the most-repeated closing block recurs and has 3 tokens or more, or occurs over 50 times."""

    def repeats(size: int) -> int:
        count = 1
        while size * (count + 1) <= len(tokens) and tokens[-size * (count + 1) : -size * count] == tokens[-size:]:
            count += 1
        return count

    size = max(range(1, 91), key=repeats)
    return repeats(size) > (1 if size >= 3 else 50)


def _zipf(tokens: list[list[int]]) -> float:
    counts = [math.log(count) for _, count in Counter(token for text in tokens for token in text).most_common(5000)]
    ranks = [math.log(rank + 1) for rank in range(len(counts))]
    return -statistics.linear_regression(ranks, counts).slope if len(counts) > 1 else math.nan


def _judge(
    flag: str, name: str, judges: MetricArguments, device: "torch.device | str"
) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase", int]:
    """The frozen model that a flag names, its tokenizer and its context length."""
    import transformers

    import decoding

    hub = judges if isinstance(judges, ModelArguments) else ModelArguments()
    options = {"cache_dir": hub.cache_dir, "token": hub.token, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        options["use_safetensors"] = None if hub.allow_pickle else True
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_kernels=False, **options)
    except (OSError, ValueError) as error:
        raise cli.UserError(f"--{flag} {name} can't be loaded: {str(error).splitlines()[0]}") from error
    decoding.check_causal(model.config, f"--{flag} {name}")
    model.set_attn_implementation(decoding.attention_for(model))
    return model.requires_grad_(False).to(device), tokenizer, decoding.context_length(model.config) or 2048


def _perplexity(
    prompts: list[str],
    completions: list[str],
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    limit: int,
) -> list[float]:
    """exp((NLL(prompt + completion) - NLL(prompt)) / added tokens): averaged over texts, and pooled."""
    import torch

    def surprise(text: str) -> torch.Tensor:  # (tokens,)
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = torch.tensor([first, *tokenizer.encode(text, add_special_tokens=False, verbose=False)]).to(model.device)
        losses = torch.zeros(0)
        while len(losses) < len(ids) - 1:  # past the judge's context, in windows that overlap by half
            start = max(len(losses) - limit // 2, 0)
            window = ids[start : start + limit]
            fresh = torch.nn.functional.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
            losses = torch.cat([losses, fresh[len(losses) - start :].cpu()])
        return losses.double()

    texts = [(surprise(prompt), surprise(prompt + text)) for prompt, text in zip(prompts, completions, strict=True)]
    added = [(whole.sum() - lead.sum(), len(whole) - len(lead)) for lead, whole in texts if len(whole) > len(lead)]
    if len(added) < len(texts):
        cli.notice(f"{len(texts) - len(added)} completion(s) add no token, and are left out of the perplexity.")
    nll, count = torch.tensor(added, dtype=torch.float64).reshape(-1, 2).T
    return [(nll / count).exp().mean().item(), (nll.sum() / count.sum()).exp().item()]


def _mauve(
    prompts: list[str], pairs: _Pairs, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", limit: int
) -> float:
    """Each text, with its prompt, is the last hidden state of its first 1,024 tokens, as in the mauve package."""
    import torch

    def features(texts: Iterable[str]) -> "np.ndarray":
        rows = tokenizer(list(texts), truncation=True, max_length=min(limit, 1024))["input_ids"]
        batches = (torch.tensor([row or [tokenizer.eos_token_id]], device=model.device) for row in rows)
        return torch.stack([model.base_model(ids).last_hidden_state[0, -1].clone() for ids in batches]).cpu().numpy()

    ours = features(prompt + text for prompt, (text, _) in zip(prompts, pairs, strict=True))
    theirs = features(prompt + answers[0] for prompt, (_, answers) in zip(prompts, pairs, strict=True))
    return cli.require("mauve", "eval").compute_mauve(p_features=theirs, q_features=ours).mauve
