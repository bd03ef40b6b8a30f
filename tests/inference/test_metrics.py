import json
import math
import statistics
import sys

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from real_templates import TEMPLATES, tokenizer_for

from packtrain import cli, console
from packtrain.data import templates
from packtrain.data.items import Chat
from packtrain.flags.run import MetricArguments, score_names
from packtrain.inference.metrics import check_metrics, greater_is_better, score
from packtrain.inference.tool_parsing import tool_calls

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


FORMS = ["qwen3", "qwen3_coder", "qwen3_coder_v2", "llama3_1", "glm4moe", "glm5", "gemma4"]
FORMS += ["gptoss", "lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct_v2", "mistral_large_4"]
FORMS += ["deepseekv3", "deepseekv4_1_flash", "inkling"]


@pytest.mark.parametrize("name", FORMS)
def test_a_call_is_read_back_as_its_template_writes_it(name):
    if name not in TEMPLATES:
        pytest.skip("needs trl's templates")
    made = {"name": "get_tide", "arguments": {"a": -1.5, "b": "x: {y}", "c": [1, {"d": True}]}}
    calls = [{"type": "function", "function": made}]
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    template = templates.own_template(tokenizer_for(TEMPLATES[name].read_text()))
    chat = Chat(messages)
    [ids] = template.encoder.encode([template.for_chat(chat).reply(chat, set())], [None])
    assert tool_calls(template.split_reply(template.decode(ids.tolist()))[1]) == [made]


PIECES = ['{"', '"name"', ":", "}", "<tool_call>", "f", "(", ")", "<function_calls>", "=", "1e999"]


@given(st.lists(st.sampled_from(PIECES)))
def test_any_text_can_be_searched_for_calls(parts):
    text = "".join(parts)
    assert one("exact_match", [text], [[text]]) == 1


def test_a_reference_without_a_number_is_refused():
    with pytest.raises(console.UserError, match="a number in the reference 'many'"):
        one("final_number", ["3"], ["many"])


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
