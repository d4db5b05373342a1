"""Strings, chat templates, evaluation, and what a model shows of itself."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

from cuquant import Model, load_model
from cuquant._models import text

from ..support.targets import need_model
from .exact import exact_logits
from .makers import random_ids, tensors_of, write_model, write_tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "system", "content": "é {{ 1 + 1 }}"}, {"role": "user", "content": "<b>"}]


def test_a_string_is_continued_as_its_ids_are(folder):
    model, tokenizer = Model(load_model(folder), np), text.Tokenizer(folder / "tokenizer.json")
    as_text, as_ids = model.generate(["Once", tokenizer.encode("Once")], 40)
    assert len(as_text) > 20
    assert as_text == "".join(tokenizer.decode(as_ids)) == "".join(model.stream("Once", 40))


def test_pieces_are_whole_characters_and_no_special_tokens(folder):
    tokenizer = text.Tokenizer(folder / "tokenizer.json")
    ids = tokenizer.encode("a€<s> 👩é")
    assert list(tokenizer.decode(ids)) == ["a", "€", " ", "👩", "é"]
    assert list(tokenizer.decode(ids[1:-1], after=ids[:1])) == ["€", " ", "👩"]


def test_a_reply_that_ends_inside_a_character_keeps_those_before_it(tmp_path):
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = ["a", "b", "Ã", "©", "bÃ"]  # "Ã" and "©" stand for the bytes of "é"
    tokenizer = text.Tokenizer(write_tokenizer(tmp_path, vocabulary, [("b", "Ã")], by_bytes))
    assert list(tokenizer.decode([0, 4, 3])) == ["a", "bé"]
    assert list(tokenizer.decode([0, 4])) == ["a", "b"]


def test_a_text_with_no_spaces_is_tokenized_in_pieces_too(folder):
    tokenizer = text.Tokenizer(folder / "tokenizer.json")
    long = "\N{IDEOGRAPHIC SPACE}今天天气很好。\n" * 200
    with mock.patch.object(text, "_PIECE", 300):
        pieces, sizes = zip(*tokenizer.encode_in_pieces(long), strict=True)
    assert [token for piece in pieces for token in piece] == tokenizer.encode(long)
    assert max(sizes) < 320


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "<s>s:é {{ 1 + 1 }};u:<b>;a:"),
        (
            "{% generation %}{{ messages[1] | tojson }}{% endgeneration %}",
            '{"role": "user", "content": "<b>"}',
        ),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}{{ strftime_now('%%') }}", "system%"),
    ],
)
def test_chat_continues_what_the_template_renders(folder, template, expected):
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8-sig")
    model = Model(folder, np)
    assert model._source.chat_prompt(MESSAGES) == model._source.tokenizer.encode(expected)
    assert model.chat(MESSAGES, 9) == "".join(model.stream(MESSAGES, 9)) == model.generate(expected, 9)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ([{"name": "default", "template": "{% if %}"}], "its chat template failed"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, template, message):
    model = Model(write_model(tmp_path / "model", tensors_of("qwen3"), template), np)
    with pytest.raises(ValueError, match=message):
        model.chat("Hello", 1)


@pytest.fixture
def spaced(tmp_path):
    """A tokenizer as Llama 2's, which puts a space before a text. One of its tokens spans two words."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "▁b")]
    vocabulary = ["▁", "a", "b", "\n", *map("".join, merges)]
    spelling = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return text.Tokenizer(write_tokenizer(tmp_path, vocabulary, merges, spelling))


def test_a_continuation_keeps_its_first_space(spaced):
    assert "".join(spaced.decode(spaced.encode("b"), after=spaced.encode("a"))) == " b"


def test_a_long_text_has_the_same_ids_in_pieces(spaced):
    long = "".join(np.random.default_rng(0).choice(["a", "b", " a", " b", "\n"], 20_000))
    with mock.patch.object(text, "_PIECE", 300):
        pieces, sizes = zip(*spaced.encode_in_pieces(long), strict=True)
    assert [token for piece in pieces for token in piece] == spaced.encode(long)
    assert (sum(sizes), max(sizes) < 400) == (len(long), True)


def log_probabilities(tensors, windows):
    logits = np.concatenate([exact_logits(tensors, window)[:-1] for window in windows])
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def test_evaluate_scores_each_windows_own_tokens(xp):
    ours, theirs = tensors_of("qwen3"), tensors_of("qwen3", rope_theta=30.0)
    ids = random_ids(16 + 16 + 7)
    windows = np.split(ids, [16, 32])
    p, q = log_probabilities(theirs, windows), log_probabilities(ours, windows)
    targets = np.concatenate([window[1:] for window in windows])
    got = Model(ours, xp).evaluate(ids, Model(theirs, np), window=16)
    assert got.tokens == 36
    assert got.perplexity == pytest.approx(np.exp(-q[np.arange(36), targets].mean()), 0.01)
    assert got.kl == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), 0.02)
    assert got.agreement == pytest.approx((p.argmax(1) == q.argmax(1)).mean(), abs=0.03)


def test_evaluate_takes_text_in_memory_that_does_not_grow(folder):
    model, peaks = Model(folder, np), []
    assert model.evaluate("a bé") == model.evaluate(model._source.tokenizer.encode("a bé"))
    assert model.evaluate("a bé")[::2] == (4, None)
    for sample in "some words " * 100, "some words " * 1000:
        with mock.patch.object(text, "_PIECE", 300):
            tracemalloc.start()
            model.evaluate(sample, window=128)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_it_shows_each_kind_of_layer(folder):
    model = Model(folder, np, scheme="int4", head="fp8_row")
    assert [line.split() for line in repr(model).splitlines()[2:8]] == [
        ["embedding", "float32", "69.6", "kB"],
        ["attention", "int4", "in", "groups", "of", "64", "26.1", "kB"],
        ["feed-forward", "int4", "in", "groups", "of", "64", "26.1", "kB"],
        ["norms", "and", "biases", "float32", "1.8", "kB"],
        ["head", "fp8_row", "18.5", "kB"],
        ["total", "142.1", "kB"],
    ]
    page = model._repr_html_()
    assert ("a &lt;model&gt;" in page, "<model>" in page, page.count("<tr>")) == (True, False, 7)


def test_a_real_model_chats():
    need_model(SMALL_MODEL)
    model = Model(SMALL_MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert model.chat(messages, 20).startswith("The capital of France is Paris.")
    assert model.generate("One, two, three, four,", 3) == " five, six"


def test_a_tokenizer_that_is_cut_short_is_named(folder):
    (folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ValueError, match=r"tokenizer\.json: tokenizers \S+ cannot read it"):
        Model(folder, np).generate("Once", 1)
