import json
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import cli, console
from packtrain.data.prompts import Prompt
from packtrain.flags.run import MetricArguments, score_names
from packtrain.inference import final_answers
from packtrain.inference.metrics import check_metrics, check_references, greater_is_better, score

TOKENIZER = tiny.tokenizer()


def one(name, completions, references=None, **options):
    """One metric's score, or its scores by name. A lone reference may be a string."""
    references = references or [[]] * len(completions)
    references = [[row] if isinstance(row, str) else row for row in references]
    scores = score([name], [""] * len(completions), completions, references, TOKENIZER, **options)
    return scores if len(scores) > 1 else scores[name]


def test_exact_match_and_f1_are_squads():
    completions = ["The Eiffel Tower.", "in Paris, France", "", "Rome"]
    references = [["Louvre", "eiffel tower"], ["Paris", "London"], "A", "Milan"]
    assert one("exact_match", completions, references) == 1 / 4
    assert one("f1", completions, references) == pytest.approx((1 + 2 * (1 / 3) / (1 / 3 + 1)) / 4)
    assert one("exact_match", ["a.", "(B)"], ["A", "A"]) == 1 / 2


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = 18\n#### 18\nQuestion 2: ...", "18"),
        ("So she makes $1,250.00.", "1250"),
        ("16-3", "3"),
        ("The loss is -$40.", "-40"),
        ("It falls to \u22125", "-5"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("#### Step one\nThat leaves 7 eggs", "7"),
    ],
)
def test_final_number(text, number):
    references = [f"1 + 1\n#### {number}", "#### 999", "#### 0"]
    assert one("final_number", [text, text, "no idea"], references) == 1 / 3


def call(arguments, name="f"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("metric", ["tool_call", "exact_match", "f1", "accuracy"])
def test_calls_are_compared_as_values(metric):
    for ours, theirs in [
        ({"a": -1.5}, {"a": 15}),
        ({"a": "The X"}, {"a": "x"}),
        ({"a": 1}, {"a": True}),
    ]:
        assert one(metric, [call(ours)], [call(theirs)]) == 0
    wrong = [call({"a": "1"}), call({}, "g"), call({"a": 1})[:-15], "f a 1"]
    assert one(metric, wrong, [call({"a": 1})] * 4) == 0
    assert one(metric, [call({"b": [2.0], "a": 1})], [call({"a": 1, "b": [2]})]) == 1
    assert one(metric, [call({}) + call({}, "g")], [call({}, "g") + call({})]) == 1


def test_a_mean_has_its_count_its_error_and_each_value():
    made = call({})
    found = one("tool_call", [made, "no", made, made], [made, made, "prose", made])
    assert (found, found.count) == (2 / 3, 3) and str(found.each) == "[1.0, 0.0, nan, 1.0]"
    assert found.stderr == pytest.approx(statistics.stdev([1, 0, 1]) / math.sqrt(3))
    assert math.isnan(one("f1", ["a"], ["a"]).stderr)


def test_a_completions_calls_must_be_in_the_form_of_its_template_or_of_its_reference():
    bare = json.dumps({"name": "f", "arguments": {"a": 1}})
    tagged = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    texts = [call({"a": 1}), bare, f"The form is {bare}", tagged]
    assert one("tool_call", texts, [call({"a": 1})] * 4).each == [1, 0, 0, 0]
    assert one("tool_call", texts, [bare] * 4).each == [1, 1, 0, 0]
    with_no_tokenizer = score(["tool_call"], [""] * 4, texts, [[tagged]] * 4)
    assert with_no_tokenizer["tool_call"].each == [0, 0, 0, 1]


def test_tagged_arguments_are_compared_with_the_types_of_their_schema():
    def version(text):
        return f"<function=f><parameter=v>{text}</parameter></function>"

    tools = [{"function": {"name": "f", "parameters": {"properties": {"v": {"type": "number"}}}}}]
    assert one("tool_call", [version("3.1")], [version("3.10")]) == 0
    assert one("tool_call", [version("3.1")], [version("3.10")], tools=[tools]) == 1


PIECES = ['{"', '"name"', ":", "}", "<tool_call>", "f", "(", ")", "<function_calls>", "=", "1e999"]


@given(st.lists(st.sampled_from(PIECES)))
def test_any_text_can_be_searched_for_calls(parts):
    text = "".join(parts)
    assert one("exact_match", [text], [[text]]) == 1


NOT_NUMBERS = [
    r"\frac{3}{2}", r"5\sqrt{2}", "x^2", "3/2", "(1, 2)", "1, 2", r"2\pi", "3 + 2i", "2x", "1:02",
    "x + y = 2", "x > 2", r"\sin 2", "2!", "1 or 2", "2 million", "more than 2", "#### 3/2", "odd",
    r"So it is $\frac{3}{2}$.", r"It takes 2 steps to get $\boxed{\pi}$", r"\boxed{1, 2}", "10_2",
    "It takes 5 hours for 2 people.", "The answer is 5. See page 2.",
]  # fmt: skip


def asked(*references):
    return [
        Prompt("?", [1], [text], where=f"a.jsonl, line {line}")
        for line, text in enumerate(references, 1)
    ]


@pytest.mark.parametrize("reference", NOT_NUMBERS)
def test_a_reference_that_is_not_a_number_is_refused(reference):
    with pytest.raises(console.UserError, match=r"line 2: --metrics final_number .* math_verify"):
        check_references(["final_number"], asked("1", reference), TOKENIZER)
    with pytest.raises(console.UserError, match="needs a number"):
        one("final_number", ["2"], [reference])


@pytest.mark.parametrize(
    "reference",
    [
        "025", "25.0", "$25", r"\$25.", "2.5e1", "25%", "x = 25", "20 + 5 = 25", "25 eggs",
        "The answer is **25**.", r"So $\boxed{\textbf{(025)}}$. See page 3.", "1/2 of 50\n#### 25",
        "<answer>25</answer>", "答案是25。",
    ],
)  # fmt: skip
def test_a_reference_may_spell_its_number_in_many_ways(reference):
    assert one("final_number", ["It is 25", reference, "2"], [reference] * 3).each == [1, 1, 0]


def test_a_piece_of_a_completions_formula_is_not_its_number():
    wrong = [r"\frac{3}{2}", "It is 3/2.", "x^2", r"2\sqrt{x}", r"\boxed{1, 2}", r"\boxed{x} in 2"]
    right = [r"\boxed{2}, after 3 tries", "#### 2 eggs in 3 days", r"\boxed{x_1 = 2}", r"2^\circ"]
    assert one("final_number", wrong + right, ["2"] * 10).each == [0] * 6 + [1] * 4


def test_exact_match_changes_no_number():
    texts = ["2", "15", "32", "12", "1000.", "24 - 10"]
    references = ["-2", "1.5", "3/2", "(1,2)", "$1,000", "24-10"]
    assert one("exact_match", texts, references).each == [0, 0, 0, 0, 1, 0]


def test_math_verify_compares_formulas():
    pytest.importorskip("math_verify")
    for reference, right in [
        (r"\frac{3}{2}", "It is 1.5"),
        (r"5\sqrt{2}", r"So we get $\sqrt{50}$."),
        ("x^2", r"It is x \cdot x."),
        ("(2, 5)", r"Then \boxed{(2,5)}, in 3 steps."),
        ("4 + 3\n#### 7", r"\frac{14}{2}"),
    ]:
        texts = [reference, right, "It is 2", "5", ""]
        assert one("math_verify", texts, [reference] * 5).each == [1, 1, 0, 0, 0]
    for reference in ("odd", "Add $x$ to $y$, and then halve $z$."):
        with pytest.raises(console.UserError, match=r"line 2: .* no one formula .* \\boxed"):
            check_references(["math_verify"], asked("1", reference), TOKENIZER)


@pytest.mark.lengthy
def test_math_verify_works_outside_the_main_thread():
    pytest.importorskip("math_verify")
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(one, "math_verify", ["0.5", "2"], [r"\frac12"] * 2).result()
    assert found.each == [1, 0]


@pytest.mark.parametrize(
    ("metric", "references", "message"),
    [
        ("final_number", ["1", "odd", "even"], r"line 2: .* 'odd'.* \(2 of 3 prompts"),
        ("tool_call", ["It is sunny."], "no reference makes a call"),
        ("binary_f1", ["cat", "dog"], "two labels"),
        ("rouge", ["Café", "Привет, 2"], "line 2: .* only Latin letters"),
    ],
)
def test_all_references_are_checked_at_the_start(metric, references, message):
    pytest.importorskip({"binary_f1": "sklearn", "rouge": "rouge_score"}.get(metric, "json"))
    with pytest.raises(console.UserError, match=message):
        check_references([metric], asked(*references), TOKENIZER)


def test_references_that_prompts_share_are_read_once(monkeypatch):
    read = mock.Mock(wraps=final_answers.reference_number)
    monkeypatch.setattr(final_answers, "reference_number", read)
    numbers = list(map(str, range(100)))
    assert one("final_number", numbers, [numbers] * 100) == 1
    assert read.call_count <= 200


def test_rouge_equals_that_of_its_library():
    library = pytest.importorskip("rouge_score.rouge_scorer")
    text = "The dogs' barking, in 2024, was running generously long; dogs ran"
    reference = "A dog barked generous runs in 2024 and it was the longest"
    scores = score(["rouge"], [""], [text], [[reference]])
    expected = library.RougeScorer(list(scores), use_stemmer=True).score(reference, text)
    assert scores == {key: value.fmeasure for key, value in expected.items()}


def test_rouge_stems_and_takes_the_best_reference():
    pytest.importorskip("rouge_score")
    scores = one(
        "rouge", ["Dogs barked. Cats sleep."], [["nothing alike", "Cat sleeps. Dog barks."]]
    )
    assert scores == pytest.approx({"rouge1": 1, "rouge2": 2 / 3, "rougeL": 1 / 2, "rougeLsum": 1})


def test_bleu_with_uneven_references():
    pytest.importorskip("sacrebleu")
    # Every n-gram matches, so only brevity counts: 9 words against 4 + 12.
    # Padding the references with an empty one would make that 4 + 0.
    completions = ["a b c d", "e f g h i"]
    references = [["x y z w", "a b c d"], "e f g h i j k l m n o p"]
    assert one("bleu", completions, references) == pytest.approx(100 * math.exp(1 - 16 / 9))


def test_glue_labels_count_other_text_as_wrong():
    pytest.importorskip("sklearn")
    completions = [" Yes\n", "yes", "no", "no", "eh", "yes"]
    references = ["yes", "yes", "yes", "no", "no", "no"]
    # 2 true positives, 1 false negative, 1 true negative, 2 false positives
    assert one("accuracy", completions, references) == 3 / 6
    assert one("binary_f1", completions, references) == pytest.approx(4 / 7)
    assert one("matthews", completions, references) == pytest.approx(0)
    matthews = one("matthews", ["yes", "yes", "no", "no"], ["yes", "no", "no", "no"])
    assert matthews == pytest.approx(2 / math.sqrt(12))
    assert one("accuracy", ["b", "c", "?"], [["a", "b"], "c", "a"]) == pytest.approx(2 / 3)
    with pytest.raises(console.UserError, match="two labels"):
        one("binary_f1", ["cat", "dog"], ["cat", "dog"])


def test_correlations(capsys):
    pytest.importorskip("scipy")
    assert one("spearman", ["1", "2.0", "9"], ["1", "2", "3"]) == pytest.approx(1)
    pearson = one("pearson", ["1", "2.0", "9"], ["1", "2", "3"])
    assert pearson == pytest.approx(8 / math.sqrt(2 * 38))
    assert math.isnan(one("pearson", ["2", "2"], ["1", "3"]))
    assert one("pearson", ["none", "0", "1"], ["1", "2", "3"]) == pytest.approx(1)
    assert "1 of 3 completions hold no number" in capsys.readouterr().err


def test_dist_divides_by_words():
    expected = {
        "dist_1": (2 / 4 + 1) / 2,
        "dist_2": 2 / 4 / 2,
        "dist_3": 2 / 4 / 2,
        "dist_4": 1 / 4 / 2,
    }
    assert one("dist", ["a b a b", "c", ""]) == expected


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("xyabcabc", 1),
        ("abcabcx", 0),
        ("xababab", 0),
        ("x" + "a" * 50, 0),
        ("x" + "a" * 51, 1),
        ("", 0),
    ],
)
def test_repetition(text, loops):
    assert one("repetition", [text]) == loops


def test_zipf():
    assert one("zipf", ["a" * 12 + "b" * 6, "c" * 4 + "d" * 3]) == pytest.approx(1)
    assert math.isnan(one("zipf", ["aaa"]))


def stock_nll(model, text):
    ids = torch.tensor([[0, *TOKENIZER.encode(text)]])
    return model(ids, labels=ids).loss.item() * len(text) if text else 0.0


def test_perplexity_is_of_the_completion_given_the_prompt(model_dir):
    model = tiny.model()
    prompts = ["Once upon", "", "x"]
    texts = [" a time", "Hi", ""]
    nll = [
        stock_nll(model, p + t) - stock_nll(model, p) for p, t in zip(prompts, texts, strict=True)
    ]
    judges = MetricArguments(metrics=["perplexity"], autoregressive_eval_model=model_dir)
    scores = score(["perplexity"], prompts, texts, [[]] * 3, judges=judges)
    mean = (math.exp(nll[0] / 7) + math.exp(nll[1] / 2)) / 2
    assert scores["judge_perplexity"] == pytest.approx(mean, rel=1e-4)
    assert scores["judge_perplexity_pooled"] == pytest.approx(math.exp(sum(nll) / 9), rel=1e-4)
    assert [value.count for value in scores.values()] == [2, 2]  # the third adds no token


def test_perplexity_reads_past_the_judges_context(tmp_path):
    # Two layers with a window of 3 see 5 tokens, so overlapping windows of 16 lose nothing.
    text = "a text that is a good deal longer than the judge's context"
    changes = {"sliding_window": 3}
    judge = tiny.save(tmp_path, "mistral", max_position_embeddings=16, **changes)
    judges = MetricArguments(metrics=["perplexity"], autoregressive_eval_model=judge)
    scores = one("perplexity", [text], judges=judges)
    expected = math.exp(stock_nll(tiny.model("mistral", **changes), text) / len(text))
    assert scores["judge_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_mauve_tells_like_from_unlike(model_dir):
    pytest.importorskip("mauve")
    judges = MetricArguments(metrics=["mauve"], mauve_model=model_dir)
    references = [f"the answer is {n} of them" for n in range(30)]
    assert one("mauve", references[::-1], references, judges=judges) == pytest.approx(1)
    assert one("mauve", [f"ZZZ{n}QQQQ" for n in range(30)], references, judges=judges) < 0.1


def test_early_refusals(monkeypatch):
    assert cli.parse(MetricArguments, ["--metrics", "f1,dist", "f1"]).metrics == ["f1", "dist"]
    with pytest.raises(console.UserError, match="Did you mean rouge"):
        MetricArguments(metrics=["rogue"])
    with pytest.raises(console.UserError, match="does nothing without --metrics mauve"):
        MetricArguments(metrics=["f1"], mauve_model="gpt2")
    with pytest.raises(console.UserError, match="f1 needs a reference"):
        check_metrics(["dist", "f1"], has_references=False)
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(console.UserError, match=r"\[eval\]"):
        check_metrics(["bleu"], has_references=True)


def test_the_keys_that_a_best_checkpoint_can_be_chosen_by():
    dist = ["dist_1", "dist_2", "dist_3", "dist_4"]
    perplexity = ["judge_perplexity", "judge_perplexity_pooled"]
    assert score_names(["perplexity", "f1", "dist"]) == [*perplexity, "f1", *dist]
    assert list(score(["f1", "dist"], [""], ["a"], [["a"]])) == ["f1", *dist]


def test_directions():
    assert all(map(greater_is_better, ["bleu", "eval_rougeL", "dist_2", "mauve"]))
    assert not any(
        map(greater_is_better, ["loss", "eval_loss/web", "judge_perplexity", "repetition"])
    )


@pytest.mark.parametrize("metric", ["final_number", "math_verify"])
@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("#### 1. Add\n1 + 1 = 2\n\nSo \\boxed{2}.", "2", "1"),
        ("#### 3 steps\nSo \\boxed{2}.", "2", "3"),
        ("\\boxed{1\\,000}", "1000", "0"),
        ("\\boxed{- 2}", "-2", "2"),
        ("\\boxed{x = 5\\,\\text{m}}", "5", "6"),
        ("答案是12。", "12", "2"),
        *[(f"\\boxed{{{box}}}", None, "2") for box in ("x+2", "2k", "\\log 2", "x \\le 2")],
        ("\\boxed{5!}", None, "5"),
        ("It is 5√2", None, "5"),
    ],
)
def test_the_whole_stated_answer_is_scored(metric, text, right, wrong):
    pytest.importorskip("math_verify")
    references = [[wrong], [right]] if right else [[wrong]]
    count = len(references)
    assert list(one(metric, [text] * count, references).each) == [0, 1][:count]
