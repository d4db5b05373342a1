"""gpt-oss's reasoning is kept apart from its answer."""

from unittest import mock

import numpy as np
import pytest

from cuquant import Model
from cuquant._cli import main
from cuquant._models.generation import Generation

from .makers import tensors_of, write_model

MARKS = "<s>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
REASONING = "<|channel|>analysis<|message|>Be kind.<|end|><|start|>assistant"
ANSWER = "<|channel|>final<|message|>Olá"
SHOWN = "<think>\nBe kind.\n</think>\n\n"


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", tensors_of("gpt_oss"), special=MARKS)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (REASONING + ANSWER, SHOWN + "Olá"),
        (ANSWER, "Olá"),
        (REASONING, SHOWN),
        (REASONING.partition("<|end|>")[0], SHOWN),
    ],
)
def test_reasoning_comes_between_tags(folder, capsys, written, expected):
    model = Model(folder, np)
    with mock.patch.object(Generation, "stream", return_value=model._source.tokenizer.encode(written)):
        assert model.chat("Hello", 99) == expected
        assert (main(["generate", str(folder), "Hello"]), capsys.readouterr().out) == (0, expected + "\n")


def test_the_next_turn_is_given_the_answer_alone(folder):
    source = Model(folder, np)._source
    messages = [{"role": role, "content": SHOWN + "Olá"} for role in ("assistant", "user")]
    assert source.chat_prompt(messages) == source.tokenizer.encode(f"<s>a:Olá;u:{SHOWN}Olá;a:")
