"""The metrics of --metrics, which score generated text. `score` computes them.

torch and the metrics' libraries are imported on use, so that --help stays quick.
"""

import collections
import functools
import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

from packtrain import console
from packtrain.flags.run import REFERENCE_METRICS, MetricArguments, check_metric_names, score_names
from packtrain.inference import final_answers
from packtrain.inference.references import References, words

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from packtrain.data.prompts import Prompt
    from packtrain.data.template_jinja import Tools
    from packtrain.inference.judging import Judge

# The module that each of these metrics needs, from the extra "eval", or "math" for math_verify.
_LIBRARIES = {
    "math_verify": "math_verify",
    "rouge": "rouge_score.rouge_scorer",
    "bleu": "sacrebleu",
    "mauve": "mauve",
    "binary_f1": "sklearn.metrics",
    "matthews": "sklearn.metrics",
    "pearson": "scipy.stats",
    "spearman": "scipy.stats",
}
_LOWER_IS_BETTER = ("loss", "divergence", "perplexity", "repetition", "zipf")
# The labels that binary_f1 takes for the positive class.
_POSITIVE = ("1", "true", "yes", "positive", "acceptable", "equivalent", "duplicate", "entailment")
# The form of the references that each of these metrics needs, and that not every text has.
_NEEDS = {
    "final_number": "numbers",
    "pearson": "numbers",
    "spearman": "numbers",
    "math_verify": "formulas",
    "rouge": "latin_prose",
}

_Pairs = list[tuple[str, References]]  # each completion with its references


class Score(float):
    """A score, with the count of completions that it is over.

    A mean also has each completion's own value, and its standard error.
    """

    count: int
    each: Sequence[float] = ()  # NaN where the metric does not apply
    stderr: float | None = None

    @classmethod
    def mean(cls, values: Iterable[float]) -> "Score":
        """The mean of those values that are not NaN."""
        each = [float(value) for value in values]
        known = [value for value in each if not math.isnan(value)]
        count = len(known)
        mean = cls.over(count, statistics.fmean(known) if known else math.nan)
        mean.each = each
        mean.stderr = math.nan
        if count > 1:
            deviations = [value - mean for value in known]
            mean.stderr = math.hypot(*deviations) / math.sqrt(count * (count - 1))
        return mean

    @classmethod
    def over(cls, count: int, value: float) -> "Score":
        """A score of `count` completions as a whole, such as BLEU."""
        score = cls(value)
        score.count = count
        return score


def check_metrics(names: Sequence[str], has_references: bool, *, flag: str = "--metrics") -> None:
    """Refuse, before any time is spent, a metric that is unknown or lacks what it needs."""
    check_metric_names(names)
    for name in names:
        if name in REFERENCE_METRICS and not has_references:
            raise console.UserError(
                f"{flag} {name} needs a reference for every prompt. See --response_column."
            )
        if name in _LIBRARIES:
            _library(name)


def check_references(
    names: Sequence[str],
    prompts: Sequence["Prompt"],
    tokenizer: "PreTrainedTokenizerBase | None",
    *,
    flag: str = "--metrics",
) -> None:
    """Refuse, before any time is spent, a metric that can't score the reply to every prompt."""
    check_metrics(names, has_references=True)
    names = [name for name in names if name in REFERENCE_METRICS]
    if not (names and prompts):
        return
    tools = [prompt.tools for prompt in prompts]
    references = _read_references([prompt.references for prompt in prompts], tools, tokenizer)
    for name in names:
        problems = [_problem(name, answers) for answers in references]
        unfit = [prompt for prompt, problem in zip(prompts, problems, strict=True) if problem]
        if unfit:
            where = unfit[0].where or f"The prompt {unfit[0].text[:60]!r}"
            count = f" ({len(unfit):,} of {len(prompts):,} prompts can't be scored.)"
            problem = next(filter(None, problems))
            raise console.UserError(f"{where}: {flag} {name} {problem}{count * (len(unfit) > 1)}")
    if "tool_call" in names and not any(answers.calls for answers in references):
        raise console.UserError(
            f"{flag} tool_call has nothing to score: no reference makes a call. "
            "Give chats in which a reply has tool_calls."
        )
    if "binary_f1" in names:
        _positive_label({next(iter(answers.labels)) for answers in references})


def _problem(metric: str, references: References) -> str:
    """Why a metric can't use these references, or "" if it can."""
    if not references.texts:
        return "needs a reference for every prompt. See --response_column."
    try:
        getattr(references, _NEEDS.get(metric, "texts"))
    except console.UserError as error:
        return str(error)
    return ""


def _read_references(
    references: list[list[str]],
    tools: Sequence["Tools"],
    tokenizer: "PreTrainedTokenizerBase | None",
) -> list[References]:
    """Equal prompts share one list, which may be long, so each list is read only once."""
    by_list: dict[int, References] = {}
    for texts, own_tools in zip(references, tools or [()] * len(references), strict=True):
        by_list.setdefault(id(texts), References(texts, own_tools, tokenizer))
    return [by_list[id(texts)] for texts in references]


def _library(metric: str) -> ModuleType:
    return console.require(_LIBRARIES[metric], "math" if metric == "math_verify" else "eval")


def greater_is_better(name: str) -> bool:
    """Whether a score or loss of this name, such as eval_loss/web, is better when it is greater."""
    metric = name.split("/")[0]
    return not any(word in metric for word in _LOWER_IS_BETTER)


def needs_tokenizer(names: Sequence[str]) -> bool:
    """Whether any of these metrics counts tokens."""
    return "repetition" in names or "zipf" in names


def needs_judge(names: Sequence[str]) -> bool:
    """Whether any of these metrics runs a model."""
    return "perplexity" in names or "mauve" in names


def score(
    names: Sequence[str],
    prompts: list[str],
    completions: list[str],
    references: list[list[str]],
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    judges: MetricArguments | None = None,
    device: "torch.device | str" = "cpu",
    tools: Sequence["Tools"] = (),
) -> dict[str, Score]:
    """The named metrics of the completions. A score that these texts leave undefined is NaN.

    `completions` have no reasoning. Their calls are read by the template of `tokenizer`, and typed
    by each one's `tools`. `judges` has the flags that name the models for perplexity and mauve,
    which run on `device`.
    """
    check_metrics(names, all(references))
    tokens = []
    if needs_tokenizer(names):
        if tokenizer is None:
            raise ValueError("repetition and zipf count tokens, so they need a tokenizer")
        tokens = tokenizer(completions, add_special_tokens=False)["input_ids"]
    texts = _Texts(prompts, completions, _read_references(references, tools, tokenizer), tokens)
    count = len(texts.pairs)
    scores = {}
    for name in names:
        problems = (_problem(name, answers) for answers in texts.references if name in _NEEDS)
        if problem := next(filter(None, problems), ""):
            raise console.UserError(f"The metric {name} {problem}")
        values = _compute(name, texts, judges or MetricArguments(), device)
        for key, value in zip(score_names([name]), values, strict=True):
            scores[key] = value if isinstance(value, Score) else Score.over(count, value)
    return scores


@dataclass
class _Texts:
    """What is being scored. Each list has an entry for each completion."""

    prompts: list[str]
    completions: list[str]
    references: list[References]
    tokens: list[list[int]]  # empty unless a metric counts them

    @functools.cached_property
    def pairs(self) -> _Pairs:
        return list(zip(self.completions, self.references, strict=True))

    @functools.cached_property
    def prose(self) -> _Pairs:
        """The pairs for metrics that compare words: see `References.as_prose`."""
        return [(answers.as_prose(text), answers) for text, answers in self.pairs]


def _compute(
    name: str, texts: _Texts, judges: MetricArguments, device: "torch.device | str"
) -> Sequence[float]:
    """One metric's values, in the order of its `score_names`."""
    match name:
        case "exact_match":
            return [Score.mean(_exact_match(*pair) for pair in texts.prose)]
        case "f1":
            return [Score.mean(_best_f1(*pair) for pair in texts.prose)]
        case "final_number":
            return [Score.mean(_same_final_number(*pair) for pair in texts.pairs)]
        case "math_verify":
            return [Score.mean(_same_formula(*pair) for pair in texts.pairs)]
        case "tool_call":
            return [Score.mean(_same_calls(*pair) for pair in texts.pairs)]
        case "rouge":
            return _rouge(texts.prose)
        case "bleu":
            return [_bleu(texts.completions, [answers.texts for answers in texts.references])]
        case "accuracy":
            return [_accuracy(*_labels(texts.prose))]
        case "binary_f1":
            return [_binary_f1(*_labels(texts.prose))]
        case "matthews":
            return [_matthews(*_labels(texts.prose))]
        case "pearson" | "spearman":
            return [_correlation(name, texts.pairs)]
        case "dist":
            return [_distinct(texts.completions, n) for n in range(1, 5)]
        case "repetition":
            return [Score.mean(map(_ends_in_a_loop, texts.tokens))]
        case "zipf":
            return [_zipf(texts.tokens)]
        case "perplexity":
            return _perplexity(texts, _load_judge("autoregressive_eval_model", judges, device))
        case "mauve":
            return [_mauve(texts, _load_judge("mauve_model", judges, device))]
    raise ValueError(f"there is no metric called {name}")


# ---------------------------------------------------------------- several samples of a prompt


def by_prompt(scores: dict[str, Score], prompts: Sequence[int]) -> dict[str, Score]:
    """The scores with pass@k added, where `prompts` says which prompt each completion answers.

    The standard errors are changed, in place, to count prompts and not completions.
    With one completion of each prompt, nothing changes.
    """
    extended = dict(scores)
    if len(set(prompts)) == len(prompts):
        return extended
    for key, mean in scores.items():
        groups = _values_by_prompt(mean, prompts)
        mean.stderr = Score.mean(map(statistics.fmean, groups)).stderr if groups else None
        if not groups or not greater_is_better(key):
            continue
        samples = min(map(len, groups))
        for k in range(1, samples + 1):
            if k == samples or k.bit_count() == 1:  # the powers of two, and all of them
                extended[f"{key}_pass@{k}"] = Score.mean(_best_of(k, group) for group in groups)
    return extended


def _values_by_prompt(mean: Score, prompts: Sequence[int]) -> list[list[float]]:
    """Each prompt's values, from the worst to the best. A score that is no mean has none."""
    groups = collections.defaultdict(list)
    for prompt, value in zip(prompts, mean.each, strict=False):
        if not math.isnan(value):
            groups[prompt].append(value)
    return [sorted(groups[prompt]) for prompt in sorted(groups)]


def _best_of(k: int, ascending: list[float]) -> float:
    """The expected best of k values that are drawn from these. For 0s and 1s, that is pass@k."""
    subsets = math.comb(len(ascending), k)
    # The i-th worst is the best of k if the other k - 1 are among the i below it.
    return sum(value * (math.comb(i, k - 1) / subsets) for i, value in enumerate(ascending))


# ---------------------------------------------------------------- words


def _exact_match(text: str, answers: References) -> bool:
    return tuple(words(text)) in answers.normalized


def _best_f1(text: str, answers: References) -> float:
    return max(_f1(text, answer) for answer in answers.prose)


def _f1(text: str, answer: str) -> float:
    """SQuAD's F1, over the words that the two have in common."""
    predicted = Counter(words(text))
    true = Counter(words(answer))
    if predicted == true:  # even if both are empty
        return 1.0
    return 2 * (predicted & true).total() / (predicted.total() + true.total())


def _same_calls(text: str, answers: References) -> float:
    """Whether the text makes the tool calls of a reference; NaN if no reference makes any."""
    return answers.digests(text) in answers.calls if answers.calls else math.nan


def _rouge(pairs: _Pairs) -> list[Score]:
    """Each kind of ROUGE, against the reference that does best."""

    def in_lines(text: str) -> str:  # ROUGE-Lsum reads one sentence a line
        return re.sub(r"(?<=[.!?]) +", "\n", text)

    keys = score_names(["rouge"])
    scorer = _library("rouge").RougeScorer(keys, tokenizer=_stemming_tokenizer())
    best = []
    for text, answers in pairs:
        best.append(scorer.score_multi(list(map(in_lines, answers.latin_prose)), in_lines(text)))
    return [Score.mean(scores[key].fmeasure for scores in best) for key in keys]


def _stemming_tokenizer() -> SimpleNamespace:
    """rouge-score's own, but it stems each word once. Stemming would be most of ROUGE's time."""
    from nltk.stem import porter
    from rouge_score import tokenize

    stemmer = SimpleNamespace(stem=functools.cache(porter.PorterStemmer().stem))
    return SimpleNamespace(tokenize=functools.partial(tokenize.tokenize, stemmer=stemmer))


def _bleu(completions: list[str], references: list[list[str]]) -> float:
    # sacreBLEU takes one stream per reference, with None where an input has fewer.
    streams = list(itertools.zip_longest(*references))
    return _library("bleu").corpus_bleu(completions, streams).score


# ---------------------------------------------------------------- numbers


def _same_final_number(text: str, answers: References) -> bool:
    return final_answers.final_number(text) in answers.number_set


def _same_formula(text: str, answers: References) -> bool:
    return final_answers.same_formula(text, answers.formulas)


def _correlation(metric: str, pairs: _Pairs) -> float:
    """Pearson's or Spearman's correlation of the completions' numbers with the references'."""
    numbers = [final_answers.final_number(text) for text, _ in pairs]
    if None in numbers:
        console.notice(
            f"{numbers.count(None)} of {len(numbers)} completions hold no number, and count as -1."
        )
    predicted = [-1.0 if number is None else float(number) for number in numbers]
    true = [statistics.fmean(map(float, answers.numbers)) for _, answers in pairs]
    if len(set(predicted)) < 2 or len(set(true)) < 2:
        return math.nan
    stats = _library(metric)
    correlate = stats.pearsonr if metric == "pearson" else stats.spearmanr
    return correlate(true, predicted)[0]


# ---------------------------------------------------------------- labels


def _labels(pairs: _Pairs) -> tuple[list[str], list[str]]:
    """Predicted and true labels. Of several references, the one that was predicted counts."""
    predicted = []
    true = []
    for text, answers in pairs:
        label = text.strip().lower()
        predicted.append(label)
        true.append(label if label in answers.labels else next(iter(answers.labels)))
    # GLUE's rule: of two classes, a text that is neither counts as the wrong one.
    classes = set(true)
    if len(classes) == 2:
        for index, label in enumerate(predicted):
            if label not in classes:
                [predicted[index]] = classes - {true[index]}
    return predicted, true


def _accuracy(predicted: list[str], true: list[str]) -> Score:
    return Score.mean(label == answer for label, answer in zip(predicted, true, strict=True))


def _positive_label(labels: set[str]) -> str:
    positive = labels.intersection(_POSITIVE)
    if len(labels) > 2 or len(positive) != 1:
        raise console.UserError(
            "--metrics binary_f1 needs two labels in the references, "
            f"one of {', '.join(_POSITIVE)}."
        )
    return positive.pop()


def _binary_f1(predicted: list[str], true: list[str]) -> float:
    positive = _positive_label(set(true))
    is_positive = [label == positive for label in true]
    predicted_positive = [label == positive for label in predicted]
    return _library("binary_f1").f1_score(is_positive, predicted_positive)


def _matthews(predicted: list[str], true: list[str]) -> float:
    classes = set(true)
    # All texts that are no label make up one more class.
    predicted = [label if label in classes else "\n" for label in predicted]
    return _library("matthews").matthews_corrcoef(true, predicted)


# ---------------------------------------------------------------- diversity


def _distinct(completions: list[str], n: int) -> Score:
    """Dist-n: a text's count of distinct n-grams over its count of words."""
    shares = []
    for text in completions:
        parts = text.split()
        ngrams = {tuple(parts[start : start + n]) for start in range(len(parts) - n + 1)}
        shares.append(len(ngrams) / len(parts) if parts else math.nan)
    return Score.mean(shares)


def _ends_in_a_loop(tokens: list[int]) -> bool:
    """Whether a text ends by repeating a block of up to 90 tokens.

    The block that is repeated most counts. It must occur twice if it has 3 tokens or more, and
    else over 50 times.
    """

    def occurrences(size: int) -> int:
        block = tokens[-size:]
        count = 1
        while size * (count + 1) <= len(tokens):
            if tokens[-size * (count + 1) : -size * count] != block:
                break
            count += 1
        return count

    size = max(range(1, 91), key=occurrences)
    return occurrences(size) > (1 if size >= 3 else 50)


def _zipf(tokens: list[list[int]]) -> float:
    """The Zipf coefficient of the 5,000 commonest tokens: how fast frequency falls with rank."""
    commonest = Counter(token for text in tokens for token in text).most_common(5000)
    if len(commonest) < 2:
        return math.nan
    log_counts = [math.log(count) for _, count in commonest]
    log_ranks = [math.log(rank) for rank in range(1, len(commonest) + 1)]
    return -statistics.linear_regression(log_ranks, log_counts).slope


# ---------------------------------------------------------------- by a judge


def _load_judge(flag: str, judges: MetricArguments, device: "torch.device | str") -> "Judge":
    """The model that this flag names."""
    from packtrain.inference.judging import Judge

    return Judge(getattr(judges, flag), f"--{flag}", judges, device)


def _perplexity(texts: _Texts, judge: "Judge") -> list[Score]:
    """The completions' perplexity given their prompts: averaged over texts, and pooled."""
    losses, counts = judge.added_losses(texts.prompts, texts.completions)
    adds_tokens = counts > 0
    each = (losses / counts).exp().where(adds_tokens, math.nan)
    mean = Score.mean(each.tolist())
    pooled = (losses[adds_tokens].sum() / counts[adds_tokens].sum()).exp()
    return [mean, Score.over(mean.count, pooled.item())]


def _mauve(texts: _Texts, judge: "Judge") -> float:
    """MAUVE between the completions and the first references, each after its prompt."""
    generated = []
    human = []
    for prompt, (completion, answers) in zip(texts.prompts, texts.pairs, strict=True):
        generated.append(prompt + completion)
        human.append(prompt + answers.texts[0])
    result = _library("mauve").compute_mauve(
        q_features=judge.features(generated), p_features=judge.features(human)
    )
    return result.mauve
