"""`cuquant generate` and `cuquant evaluate`."""

import io
import json
import re
from unittest import mock

import pytest

from cuquant import Model
from cuquant._cli import main

from ..models.makers import CONTEXT, tensors_of, write_model

TEXT = "Un café,\nand then another.\n" * 3


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "my model", tensors_of("qwen3", dtype="bfloat16"))


def run(capsys, *words):
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def test_a_reply_ends_with_its_speed(folder, capsys):
    options = "--scheme", "int8_row", "--max-tokens", 9, "--temperature", 0.8, "--top-k", 5, "--seed", 3
    status, out, err = run(capsys, "generate", folder, "Hello", *options)
    expected = Model(folder, scheme="int8_row").chat("Hello", 9, temperature=0.8, top_k=5, seed=3)
    assert (status, out) == (0, expected + "\n")
    assert re.fullmatch(
        r"cuquant: the reply was cut at --max-tokens 9\n9 tokens, at [\d.]+ tokens a second\n", err
    )


def test_the_prompt_may_follow_the_options(folder, capsys):
    status, out, _ = run(capsys, "generate", folder, "--max-tokens", 9, "Hello")
    assert (status, out) == (0, Model(folder).chat("Hello", 9) + "\n")


def test_a_conversation_has_every_turn_before_it(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\N{BYTE ORDER MARK}Hello\r\n\nAgain"))
    model, messages = Model(folder), []
    for line in "Hello", "Again":
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.chat(messages, 6)})
    status, out, err = run(capsys, "generate", folder, "--max-tokens", 6)
    assert (status, out) == (0, f"{messages[1]['content']}\n{messages[3]['content']}\n")
    assert "12 tokens" in err


def test_a_model_with_no_template_continues_to_the_end_of_its_context(tmp_path, capsys):
    folder = write_model(tmp_path / "base", tensors_of("qwen3"), template=None)
    status, out, err = run(capsys, "generate", folder, "Once")
    assert (status, out) == (0, Model(folder).generate("Once", CONTEXT - 4) + "\n")
    assert "the end of the model's context" in err
    assert run(capsys, "generate", folder)[::2] == (
        1,
        f"cuquant: {folder}: has no chat template, so it can continue a text but not chat\n",
    )


@pytest.mark.parametrize("contents", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_evaluate_compares_with_the_stored_model(folder, capsys, contents):
    (file := folder / "some text.txt").write_bytes(contents)
    plain = Model(folder)
    expected = Model(folder, cache="uint4").evaluate(TEXT, plain, window=32)
    assert json.loads(
        run(capsys, "evaluate", folder, file, "--cache", "uint4", "--window", 32, "--json")[1]
    ) == (expected._asdict())
    alone = run(capsys, "evaluate", folder, file)[1]
    assert alone.split() == ["tokens", "83", "perplexity", f"{plain.evaluate(TEXT).perplexity:.2f}"]
    assert re.search(
        r"KL +0\.0000.*\nagreement +100\.0%", run(capsys, "evaluate", folder, file, "--baseline", folder)[1]
    )


def test_evaluate_does_without_a_stored_model_that_does_not_fit(folder, capsys):
    (file := folder / "text").write_text(TEXT, "utf-8")
    with mock.patch("cuquant._cli.evaluate.Model", side_effect=MemoryError("no room")):
        status, out, err = run(capsys, "evaluate", folder, file, "--scheme", "int4", "--json")
        assert run(capsys, "evaluate", folder, file, "--baseline", folder) == (1, "", "cuquant: no room\n")
    assert (status, json.loads(out)) == (0, Model(folder, scheme="int4").evaluate(TEXT)._asdict())
    assert "there is no baseline" in err


def test_options_of_sampling_that_change_nothing_are_pointed_out(folder, capsys):
    status, out, err = run(capsys, "generate", folder, "Hello", "--top-p", 0.9, "--max-tokens", 4)
    assert (status, out) == (0, Model(folder).chat("Hello", 4) + "\n")
    assert "change nothing without a --temperature" in err


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("utf-16"), "is not UTF-8"),
        ("plain".encode("utf-16-le"), "is not UTF-8"),
        (TEXT.encode("latin-1"), "is not UTF-8"),
        (b"", "at least two tokens"),
        (None, "No such file"),
    ],
)
def test_a_bad_text_gets_one_line(folder, capsys, contents, message):
    if contents is not None:
        (folder / "text").write_bytes(contents)
    status, out, err = run(capsys, "evaluate", folder, folder / "text")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(("option", "value"), [("--top-p", 2), ("--max-tokens", 0)])
def test_bad_options_are_refused_before_the_model_is_looked_for(tmp_path, capsys, option, value):
    status, _, err = run(capsys, "generate", tmp_path / "missing", "Hello", option, value)
    assert (status, f"got {value}" in err) == (1, True)
