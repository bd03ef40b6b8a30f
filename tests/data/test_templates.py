"""Which tokens are trained on, under real chat templates and awkward ones."""

import json
import re

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from real_templates import TEMPLATES, TOOL_TEMPLATE, TOOLS, replies, tokenizer_for
from samples import OLD_RUN, chat, examples, load, render, shown, tokenizer, write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from packtrain.console import UserError
from packtrain.data import template_replies
from packtrain.data.examples import tokenize_records
from packtrain.data.prompts import load_prompts
from packtrain.data.reply_parser import parser_for
from packtrain.data.span_encoder import unmark
from packtrain.data.template_jinja import Renderer
from packtrain.data.templates import own_template, with_template
from packtrain.data.tokenization_config import TokenizationConfig
from packtrain.flags.data import DataArguments
from packtrain.inference import decoding

# Read from the templates' sources: what ends a reply, by the start of the template's name.
# The first match counts.
ENDINGS = {
    "cohere2": "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma4|diffusion_gemma": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|end_message|><|content_model_end_sampling|>",
    "laguna(_v2)?(_training)?$": "\n</assistant>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "olmo3_instruct.*training": "<|im_end|>",
    "llava|mistral|olmo3": "</s>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "qwen|lfm2|nemotron|smollm2|phi4": "<|im_end|>",
}
# What a model must write before its answer: an empty thought, or the channel.
OPENING = (
    r"\s*(?:<think>)?\s*(?:</think>)?\s*"
    r"(?:<\|channel\|>final<\|message\|>| ?to=user<\|message\|>|<\|content_text\|>)?"
)
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
TOOL_CHAT = [
    *chat("Rain?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "drizzle"},
    {"role": "assistant", "content": "A little."},
]


PARSED_CALL = CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}


CALLED = [*chat("Rain?"), {"role": "assistant", "content": "", "tool_calls": [PARSED_CALL]}]


def load_records(tmp_path, records, *flags, **options):
    return load(tmp_path, write(tmp_path / "data.jsonl", records), *flags, **options)


def train_ids(data):
    """The ids of each training example."""
    return [ids for ids, _ in examples(data.splits["train"])]


def at_inference(using, messages):
    """The prompt that transformers renders, from the first form of content that it shows."""
    as_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]
    for form in (messages, as_parts):
        try:
            text = using.apply_chat_template(form, tokenize=False, add_generation_prompt=True)
        except Exception:
            continue
        if messages[-1]["content"] in text:
            return text


@pytest.fixture(scope="module", params=TEMPLATES)
def name(request):
    """Each of TRL's templates. Its tests run together, while transformers still has it compiled."""
    return request.param


def check_plain_replies(config, ending):
    # The first reply is also in its prompt; the second is made of the template's own markup.
    markup = f"so {ending.strip()}</think> ends"
    messages = chat("Say yes", "yes", "And then?", markup)
    runs, outcome = replies(config, messages)
    assert len(runs) == 2, outcome.error
    for turn, (before, text, ids), answer in zip([1, 3], runs, ["yes", markup], strict=True):
        assert before == at_inference(config.encoder.tokenizer, messages[:turn])
        assert re.fullmatch(OPENING + re.escape(answer + ending), text)
        assert ids[-1] in config.template.stop_token_ids() and ids.count(ids[-1]) == 1


def check_system_prompt(config, ending):
    runs, outcome = replies(config, chat("Hi", "Hello", system="Be brief"))
    if outcome.error:
        assert "refuses" in outcome.error and re.search("(?i)system|alternate", outcome.error)
    else:
        assert "Be brief" in runs[0][0]
        assert re.fullmatch(OPENING + re.escape("Hello" + ending), runs[0][1])


def check_later_system_prompts(config):
    later = [{"role": "system", "content": text} for text in ("Be kind", "Be loud")]
    first, *rest = chat("Hi", "Hello", "And?", "Yes", system="Be brief")
    runs, outcome = replies(config, [first, later[0], *rest[:2], later[1], *rest[2:]])
    if outcome.error:
        assert "refuses" in outcome.error
    else:
        assert all(text in runs[-1][0] for text in ("Be brief", "Be kind", "Be loud"))


def check_tool_calls(config, ending, header):
    runs, outcome = replies(config, TOOL_CHAT, tools=TOOLS)
    assert len(runs) == 2, outcome.error
    (asked, call, call_ids), (told, answer, _) = runs
    assert "weather" in call and "Oslo" in call and '\\"' not in call
    assert call_ids[-1] in config.template.stop_token_ids()
    assert not re.search("Rain|drizzle|The sky", call) and "drizzle" in told
    assert re.fullmatch(OPENING + re.escape(header + "A little." + ending), answer)
    assert "The sky" in asked


def check_reasoning(config, ending, inline):
    thoughts = ["hmm", "aha"]
    answers = ["first", "second"]
    messages = chat("One?", answers[0], "Two?", answers[1])
    for message, thought in zip(messages[1::2], thoughts, strict=True):
        spelled = {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
        message |= spelled if inline else {"reasoning_content": thought}
    runs, outcome = replies(config, messages)
    assert len(runs) == 2, outcome.error
    for (before, text, _), thought, answer in zip(runs, thoughts, answers, strict=True):
        assert text.endswith(answer + ending) and "?" not in text
        assert thought in text
        turn = before.rpartition("?")[2] + text
        assert turn.count("<think>") <= 1 and turn.count("</think>") <= 1
    forgets = "the template leaves out earlier reasoning" in outcome.notes
    assert ("hmm" in runs[1][0]) != forgets


def test_every_template_of_trl(name):
    using = tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8"))
    config = TokenizationConfig(DataArguments(), using, 10_000, len(using))
    ending = next((ending for pattern, ending in ENDINGS.items() if re.match(pattern, name)), None)
    if ending is None:
        pytest.skip("a family newer than this test")
    check_plain_replies(config, ending)
    check_system_prompt(config, ending)
    check_later_system_prompts(config)
    # This family's generation prompt lacks the header after a tool's result.
    header = "<|turn>model\n" if name.startswith("diffusion_gemma") else ""
    check_tool_calls(config, ending, header)
    check_reasoning(config, ending, inline=False)
    check_reasoning(config, ending, inline=True)


def with_thinking(message):
    """transformers 5.17 gives reasoning to a template only under the name that it was given."""
    if "reasoning_content" in message:
        return message | {"thinking": message["reasoning_content"]}
    return message


def test_what_is_trained_is_what_the_model_meets(name, tmp_path):
    using = tokenizer_for(TEMPLATES[name].read_text(encoding="utf-8"))
    config = TokenizationConfig(DataArguments(), using, 10_000, len(using))
    reasoned = {"role": "assistant", "content": "So.", "reasoning_content": "hmm"}
    records = [
        {"messages": chat("Hi", "Hello.")},
        {"messages": [*chat("Hm?"), reasoned]},
        {"messages": CALLED, "tools": TOOLS},
        {"messages": [*CALLED, TOOL_CHAT[2] | {"name": "weather"}, TOOL_CHAT[3]], "tools": TOOLS},
    ]
    references = []
    for record in records:
        runs, outcome = replies(config, **record)
        saved = with_template(using, config.template.source_to_save(outcome.notes))
        path = write(tmp_path / "data.jsonl", [record])
        [prompt] = load_prompts(DataArguments(data=[str(path)]), saved)
        references += prompt.references
        stops = config.template.stop_token_ids()
        assert own_template(saved).stop_token_ids() == stops

        messages = [with_thinking(message) for message in record["messages"]]
        options = {"tools": record.get("tools"), "return_dict": False}
        given = saved.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        whole = saved.apply_chat_template(messages, **options)
        ids = unmark(outcome.examples[-1].tokens)[0].tolist()
        _, _, reply = runs[-1]
        assert prompt.input_ids == given
        strips_reasoning = "hmm" in using.decode(ids) and "hmm" not in using.decode(whole)
        if whole[: len(given)] == given and not strips_reasoning:
            # GLM's reply ends at the next speaker's token.
            assert ids in (whole, [*whole, reply[-1]])
        elif not any("switches reasoning off" in note for note in outcome.notes):
            # The template disagrees with its own prompt.
            assert ids[: len(given) + len(reply)] == given + reply
        assert using.decode(ids).count("<think>") <= using.decode(ids).count("</think>")
        written = decoding.decode(saved, given, reply, stops)
        assert parser_for(saved).parse(written, given).body.strip() == prompt.references[0].strip()
    assert references[:2] == ["Hello.", "So."]
    assert "weather" in references[2] and "Oslo" in references[2]


def test_the_saved_tokenizer_writes_tools_as_they_were_trained(tmp_path):
    question, calling, tool_result, answer = TOOL_CHAT
    calling_twice = calling | {"content": "Wait.", "tool_calls": [CALL, CALL]}
    twice = [question, calling_twice, tool_result, tool_result, answer]
    records = [{"messages": twice, "tools": TOOLS}, {"messages": chat("a", "b")}]
    path = write(tmp_path / "data.jsonl", records)
    data = load(tmp_path, path, "--max_seq_length", 1000)
    listing = f"Tools that you may call:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>"
    call = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    result = "<tool_response>\ndrizzle\n</tool_response>"
    assert shown(data)[0] == (
        f"<|im_start|>user\n{listing}\n\nRain?<|im_end|>\n"
        f"<|im_start|>assistant\n⟦Wait.{call}{call}<|im_end|>⟧\n"
        f"<|im_start|>user\n{result}\n{result}<|im_end|>\n"
        "<|im_start|>assistant\n⟦A little.<|im_end|>⟧\n"
    )
    data.save_tokenizer(tmp_path / "run")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert train_ids(data) == [
        saved.apply_chat_template(twice, tools=TOOLS)["input_ids"],
        saved.apply_chat_template(chat("a", "b"))["input_ids"],
    ]

    # Training that model further.
    again = load(tmp_path, path, "--max_seq_length", 1000, using=saved)
    assert (shown(again), again.template) == (shown(data), data.template)
    plain = write(tmp_path / "plain.jsonl", [{"messages": chat("a", "b")}])
    assert load(tmp_path, plain).template == tiny.TEMPLATE


def test_a_named_tool_use_template_is_picked_as_transformers_picks_it(tmp_path):
    using = tiny.tokenizer()
    using.add_tokens(["<tool_call>"], special_tokens=True)
    records = [{"messages": TOOL_CHAT[:2], "tools": TOOLS}, {"messages": chat("a", "b")}]
    listing = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    for heading in ("Tools: ", "Use: "):  # the cache must notice the change
        tool_use = heading + listing + TOOL_TEMPLATE
        using.chat_template = {"default": tiny.TEMPLATE, "tool_use": tool_use}
        data = load_records(tmp_path, records, "--max_seq_length", 1000, using=using)
        data.save_tokenizer(tmp_path / "run")
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
        assert train_ids(data) == [
            saved.apply_chat_template(CALLED, tools=TOOLS)["input_ids"],
            saved.apply_chat_template(chat("a", "b"))["input_ids"],
        ]
        assert shown(data)[0].startswith(heading)
    [prompt, _] = load_prompts(DataArguments(data=[str(tmp_path / "data.jsonl")]), saved)
    assert prompt.references == ['<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}']


@pytest.mark.parametrize("source", [TOOL_TEMPLATE, tiny.TEMPLATE])
@pytest.mark.parametrize("special", [True, False])
def test_a_replys_own_control_token_is_a_token_and_a_users_is_text(tmp_path, source, special):
    using = tiny.tokenizer()
    using.add_tokens(["<tool_call>"], special_tokens=special)
    using.chat_template = source
    messages = chat("<tool_call>?", "<tool_call>f <|im_start|>")
    data = load_records(tmp_path, [{"messages": messages}], using=using)
    [(ids, labels)] = examples(data.splits["train"])
    assert ids.count(tiny.VOCAB) == labels.count(tiny.VOCAB) == 1
    assert data.format_example(np.array(ids), np.array(labels)) == (
        "<|im_start|>user\n«<tool_call>»?<|im_end|>\n"
        "<|im_start|>assistant\n⟦<tool_call>f «<|im_start|>»<|im_end|>⟧\n"
    )


@pytest.mark.parametrize(
    ("reply", "trained"),
    [
        ("b", "\n</think>\n\nb"),
        ("<think>\nhm\n</think>\n\nb", "hm\n</think>\n\nb"),
        ("hm\n</think>\n\nb", "hm\n</think>\n\nb"),  # as such a model writes it
    ],
)
def test_reasoning_that_the_prompt_opens_is_closed_once(tmp_path, reply, trained):
    source = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    using = tokenizer_for(source.replace("assistant\n", "assistant\n<think>\n"))
    [text] = render(tmp_path, [{"messages": chat("a", reply)}], using=using)
    assert text.endswith(f"assistant\n<think>\n⟦{trained}<|im_end|>⟧\n")


@pytest.mark.parametrize(
    "record",
    [
        {"text": "<s>a b</s>"},
        {"text": "a b</s>\n"},
        {"prompt": "<s>a", "completion": " b</s>"},
        {"messages": chat("a", "b</s>\n")},
    ],
)
def test_data_that_spells_its_own_start_and_end_gets_one_of_each(tmp_path, record):
    path = write(tmp_path / "data.jsonl", [record])
    data = load(tmp_path, path, "--split_special_tokens", "false", using=sentencepiece_like())
    [(ids, _)] = examples(data.splits["train"])
    assert (ids[0], ids.count(1), ids.count(2)) == (1, 1, 1)


def test_a_target_length_that_cannot_apply_is_noted(tmp_path, capsys):
    records = [{"messages": chat("a", "a long reply")}]
    render(tmp_path, records, "--train_on", "all", "--max_target_length", 4)
    assert "1 × --max_target_length cut nothing" in capsys.readouterr().out


@pytest.mark.skipif(not TEMPLATES, reason="needs trl's templates")
def test_reasoning_that_the_template_forgets_is_trained_turn_by_turn(tmp_path, capsys):
    messages = chat("a", "<think>hmm</think>b", "c", "<think>u</think>d")
    using = tokenizer_for(TEMPLATES["qwen3"].read_text())
    texts = render(tmp_path, [{"messages": messages}], using=using)
    start = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    second = "b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
    assert texts == [
        f"{start}⟦<think>\nhmm\n</think>\n\nb<|im_end|>⟧\n",
        f"{start}{second}⟦<think>\nu\n</think>\n\nd<|im_end|>⟧\n",
    ]
    said = capsys.readouterr().out
    assert "1 × the template leaves out earlier reasoning" in said and "control token" not in said


def test_the_alpaca_prompt_has_its_exact_bytes(tmp_path):
    records = [
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Yo"},
    ]
    with_input, without = render(tmp_path, records, "--template", "alpaca", "--max_seq_length", 400)
    assert with_input == (
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:⟦3</s>⟧"
    )
    assert without == (
        "Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nHi\n\n### Response:⟦Yo</s>⟧"
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--template tulu",
            [
                "<|system|>\nS\n<|user|>\na\n<|assistant|>\n⟦b</s>⟧\n"
                "<|user|>\nc\n<|assistant|>\n⟦d</s>⟧"
            ],
        ),
        (
            "--template alpaca",
            [
                "S\n\n### Instruction:\na\n\n### Response:⟦b</s>⟧\n\n"
                "### Instruction:\nc\n\n### Response:⟦d</s>⟧"
            ],
        ),
        ("", ["S\n\na⟦b</s>⟧c⟦d</s>⟧"]),
        ("--train_on last", ["S\n\nab</s>c⟦d</s>⟧"]),
        ("--train_on all", ["⟦S\n\nab</s>cd</s>⟧"]),
        ("--exchanges first", ["S\n\na⟦b</s>⟧"]),
        ("--exchanges pairs", ["S\n\na⟦b</s>⟧", "S\n\nc⟦d</s>⟧"]),
        ("--exchanges multiturn", ["S\n\na⟦b</s>⟧", "S\n\nab</s>c⟦d</s>⟧"]),
        ("--exchanges sliding_window", ["S\n\na⟦b</s>⟧", "S\n\nab</s>c⟦d</s>⟧", "S\n\nc⟦d</s>⟧"]),
    ],
)
def test_what_is_supervised(tmp_path, flags, expected):
    records = [{"messages": chat(*"abcd", system="S")}]
    assert render(tmp_path, records, "--template", "none", *flags.split()) == expected


TEXTS = st.lists(st.sampled_from([*tiny.SPECIAL, "a", " ", "\n", "é", "<", "user"])).map("".join)


@given(st.lists(TEXTS.filter(str.strip), min_size=4, max_size=4))
def test_messages_stay_text_whatever_they_spell(texts):
    using = tokenizer()
    config = TokenizationConfig(DataArguments(), using, 10_000, tiny.VOCAB)
    [outcome] = tokenize_records([("", {"messages": chat(*texts)})], config)
    ids, labels = unmark(outcome.examples[0].tokens)
    assert ids[ids < len(tiny.SPECIAL)].tolist() == [4, 5] * 4
    assert using.decode(ids) == using.apply_chat_template(chat(*texts), tokenize=False)
    assert using.decode(labels[labels != -100]) == f"{texts[1]}<|im_end|>{texts[3]}<|im_end|>"


def test_control_tokens_can_be_let_through(tmp_path):
    path = write(tmp_path / "data.jsonl", [{"text": "<|im_start|>a"}])
    [as_text] = train_ids(load(tmp_path, path))
    assert len(as_text) == 14
    [as_token] = train_ids(load(tmp_path, path, "--split_special_tokens", "false"))
    assert as_token[::2] == [4, 2]


def sentencepiece_like():
    """It adds BOS, puts a space before a text, and has a token that spans "a b"."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *"</s>"]
    vocab = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@pytest.mark.parametrize(
    ("record", "tokens", "supervised"),
    [
        ({"prompt": "a", "completion": " b"}, "<s> ▁a ▁b </s>", 2),
        # As the prompt alone is at inference.
        ({"prompt": "a ", "completion": "b"}, "<s> ▁a ▁ b </s>", 2),
        ({"prompt": "a", "completion": "</s>"}, "<s> ▁a < / s > </s>", 5),
        ({"text": "a b"}, "<s> ▁a ▁b </s>", 4),
    ],
)
def test_tokens_at_the_edges(tmp_path, record, tokens, supervised):
    using = sentencepiece_like()
    data = load_records(tmp_path, [record], using=using)
    [(ids, labels)] = examples(data.splits["train"])
    assert using.convert_ids_to_tokens(ids) == tokens.split()
    assert labels == [-100] * (len(ids) - supervised) + ids[-supervised:]


def test_a_token_never_spans_the_end_of_a_reply(tmp_path):
    path = tmp_path / "t.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.content }}<e>{{ 'b' if not loop.last }}{% endfor %}"
    )
    vocab = {token: i for i, token in enumerate([*"wxyzab<e>", ">b"])}
    backend = Tokenizer(models.BPE(vocab, [(">", "b")]))
    backend.decoder = decoders.Fuse()
    using = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    records = [{"messages": chat(*"wxyz")}]
    with pytest.raises(UserError, match=r"could never stop\. Give --added_tokens '<e>'"):
        render(tmp_path, records, "--template", path, using=using)
    texts = render(tmp_path, records, "--template", path, using=using, start=OLD_RUN)
    assert texts == ["w<e>⟦bx<e>⟧by<e>⟦bz<e>⟧"]


def test_one_bos_and_unknown_text_is_reported(tmp_path, capsys):
    data = load_records(tmp_path, [{"messages": chat("a", "b")}], using=sentencepiece_like())
    [ids] = train_ids(data)
    assert ids[0] == 1 and ids.count(1) == 1
    assert "unknown token" in capsys.readouterr().out


def test_a_tokenizer_without_offsets(tmp_path):
    using = transformers.ByT5Tokenizer()
    data = load_records(tmp_path, [{"prompt": "a", "completion": "</s>"}], using=using)
    assert shown(data) == ["a⟦</s></s>⟧"]
    assert train_ids(data)[0].count(using.eos_token_id) == 1


def test_a_template_with_no_end_token_gets_eos(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(source + "{{ 'assistant:' if add_generation_prompt }}")
    texts = render(tmp_path, [{"messages": chat("a", "b")}], "--template", tmp_path / "t.jinja")
    assert texts == ["user: a\nassistant:⟦ b</s>⟧"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}", "can't render"),
        ("nothing", "leaves out the text"),
        (
            "{% for m in messages %}{{ m.content | upper }}</s>{% endfor %}",
            "line 1: the chat template alters",
        ),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, source, message):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(UserError, match=message):
        render(tmp_path, [{"messages": chat("a", "b")}], "--template", tmp_path / "t.jinja")


def long_chat(exchanges):
    """With a system prompt, calls, and replies that are not supervised or only in part."""
    messages = [{"role": "system", "content": "Be brief"}]
    for i in range(exchanges):
        messages += TOOL_CHAT if i % 5 == 1 else chat(f"ask {i}", f"say {i}")
        if i % 7 == 3:
            messages[-1] = messages[-1] | {"weight": 0}
        if i % 7 == 5:
            parts = [{"text": "not this ", "weight": 0}, {"text": "but this"}]
            messages[-1] = messages[-1] | {"content": parts}
    return {"messages": messages, "tools": TOOLS}


def outcome_of(record, source, length=100_000, **flags):
    """A record's tokens, notes, counts and error under this template."""
    using = tokenizer_for(source)
    config = TokenizationConfig(DataArguments(**flags), using, length, len(using))
    [outcome] = tokenize_records([("here", record)], config)
    tokens = [example.tokens.tolist() for example in outcome.examples]
    return tokens, outcome.notes, outcome.counts, outcome.error


NUMBERED = TOOL_TEMPLATE.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
SOME = ["deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3_1", "qwen2_5", "qwen3"]


@pytest.mark.parametrize(
    "name", ["tiny", "numbered", *(name for name in SOME if name in TEMPLATES)]
)
def test_a_long_chat_gets_the_tokens_of_rendering_each_reply_after_all_its_history(
    name, monkeypatch
):
    own_sources = {"tiny": TOOL_TEMPLATE, "numbered": NUMBERED}
    source = own_sources.get(name) or TEMPLATES[name].read_text(encoding="utf-8")
    fast = outcome_of(long_chat(14), source)
    monkeypatch.setattr(template_replies, "_STRIDE", 999)
    assert fast == outcome_of(long_chat(14), source) and fast[0]


def test_the_messages_that_are_rendered_grow_as_the_turns_do(monkeypatch):
    message_counts = []
    original = Renderer.render

    def counting(self, messages, *args, **kwargs):
        message_counts.append(len(messages))
        return original(self, messages, *args, **kwargs)

    def messages_rendered(exchanges):
        message_counts.clear()
        outcome_of(long_chat(exchanges), TOOL_TEMPLATE)
        return sum(message_counts)

    monkeypatch.setattr(Renderer, "render", counting)
    short = messages_rendered(20)
    assert messages_rendered(200) < 12 * short


# As Qwen3's does, it opens only the last reply with an empty thought.
REWRITING = TOOL_TEMPLATE.replace(
    "{{ m.content", "{% if loop.last and m.role == 'assistant' %}<hm>{% endif %}{{ m.content"
)


@pytest.mark.parametrize("overlong", ["turns", "truncate", "drop"])
@pytest.mark.parametrize("name", ["rewriting", "numbered", *TEMPLATES.keys() & {"qwen3"}])
def test_replies_past_the_row_are_counted_as_if_each_had_been_rendered(name, overlong, monkeypatch):
    own_sources = {"rewriting": REWRITING, "numbered": NUMBERED}
    source = own_sources.get(name) or TEMPLATES[name].read_text(encoding="utf-8")
    tokens, _, counts, error = outcome_of(long_chat(30), source, 1500, overlong=overlong)
    monkeypatch.setattr(template_replies, "_STRIDE", 999)
    expected, _, all_counts, _ = outcome_of(long_chat(30), source, 1500, overlong=overlong)
    assert tokens == expected and not error
    assert counts.total() == all_counts.total() > 5


def test_the_search_for_the_first_overlong_reply_finds_what_a_scan_would():
    for exchanges in range(1, 20):
        messages = chat(*"ab" * exchanges)
        replies = list(range(1, len(messages), 2))
        for limit in range(len(messages) + 1):
            found = template_replies.first_overlong(messages, replies, limit.__le__)
            assert found == next((index for index in replies if index >= limit), replies[-1])


def test_a_template_that_rewrites_turns_renders_few_of_those_past_the_row(monkeypatch):
    original = Renderer.render
    message_counts = []

    def counting(self, messages, *args, **kwargs):
        message_counts.append(len(messages))
        return original(self, messages, *args, **kwargs)

    monkeypatch.setattr(Renderer, "render", counting)
    tokens, *_ = outcome_of({"messages": chat(*"ab" * 500)}, REWRITING, 200)
    assert len(tokens) == 500 and 3 < sum(map(bool, tokens)) < 20
    assert sum(message_counts) < 10 * 1000  # all of them would be 500,000


@pytest.mark.parametrize("shown", ["{{ m.reasoning_content }}", ""], ids=["kept", "as text"])
def test_a_long_chat_is_not_searched_whole_for_each_thought(shown, monkeypatch):
    searched = []
    original = template_replies._shows

    def measuring(text, part):
        searched.append(len(text))
        return original(text, part)

    monkeypatch.setattr(template_replies, "_shows", measuring)
    messages = chat(*"ab" * 50)
    for i, message in enumerate(messages):
        message["reasoning_content"] = f"hm{i}"
    source = tiny.TEMPLATE.replace("{{ m.c", shown + "{{ m.c")
    _, notes, _, error = outcome_of({"messages": messages}, source)
    assert not error and any("written as text" in note for note in notes) == (not shown)
    assert sum(size > 1000 for size in searched) <= 1


@pytest.mark.parametrize("exchanges", ["multiturn", "sliding_window"])
@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_windows_too_long_for_a_row_are_counted_as_if_each_had_been_rendered(
    exchanges, overlong, monkeypatch
):
    flags = {"exchanges": exchanges, "overlong": overlong}
    fast = outcome_of(long_chat(14), TOOL_TEMPLATE, 200, **flags)
    monkeypatch.setattr("packtrain.data.chat_windows._MANY_WINDOWS", 999)
    assert fast == outcome_of(long_chat(14), TOOL_TEMPLATE, 200, **flags)
    tokens, _, counts, _ = fast
    dropped = sum(count for note, count in counts.items() if "dropped" in note)
    assert dropped == tokens.count([]) > 5


def test_the_summary_counts_each_dropped_example(tmp_path, capsys):
    kept = render(tmp_path, [{"messages": chat(*"ab" * 30)}], "--exchanges", "multiturn")
    assert f"  {30 - len(kept)} × dropped" in capsys.readouterr().out and len(kept) < 20
