"""`cuquant generate`: one reply as it comes, or a conversation."""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .._api.tokens import Sampling
from .._models.arguments import checked_count
from .._models.model import Model
from .models import in_single_lines, open_model
from .stderr import warn
from .text import count

# The first token comes from the prompt's pass, and the second waits until a step has been captured.
_TOKENS_BEFORE_STEADY = 2


class _Stopwatch:
    """Times the tokens of all the replies, once each is under way."""

    def __init__(self) -> None:
        self.tokens = 0
        self._timed_tokens, self._seconds = 0, 0.0

    def timing(self, tokens: Iterable[int]) -> Iterator[int]:
        before = time.perf_counter()
        for number, token in enumerate(tokens):
            now = time.perf_counter()
            if number >= _TOKENS_BEFORE_STEADY:
                self._timed_tokens += 1
                self._seconds += now - before
            self.tokens, before = self.tokens + 1, now
            yield token

    def __str__(self) -> str:
        if not self._seconds:
            return f"{count(self.tokens, 'token')}, too few to count tokens a second"
        return f"{count(self.tokens, 'token')}, at {self._timed_tokens / self._seconds:.1f} tokens a second"


class _Speaker:
    def __init__(self, model: Model, max_tokens: int, sampling: dict[str, Any]) -> None:
        self.stopwatch = _Stopwatch()
        self._model, self._source = model, model._source
        self._max_tokens, self._sampling = max_tokens, sampling

    def answer(self, prompt: str) -> None:
        if self._source.template:
            self._say(self._source.chat_prompt([{"role": "user", "content": prompt}]))
        else:
            self._say(self._source.tokenizer.encode(prompt), continues=True)

    def converse(self, lines: Iterable[str]) -> None:
        self._source.require_template()  # before anyone types
        messages = []
        for line in lines:
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": self._say(self._source.chat_prompt(messages))})

    def _say(self, prompt: list[int], continues: bool = False) -> str:
        room = self._source.config.rope.context - len(prompt)
        most = min(self._max_tokens, max(room, 1))  # with no room, the model says what is wrong
        tokens, before = self._model.stream(prompt, most, **self._sampling), self.stopwatch.tokens
        timed = self.stopwatch.timing(tokens)
        reply = self._source.tokenizer.decode(timed, prompt) if continues else self._source.chat_reply(timed)
        pieces = []
        for piece in reply:
            print(piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        if self.stopwatch.tokens - before == most:
            limit = f"--max-tokens {most}" if most == self._max_tokens else "the end of the model's context"
            warn(f"the reply was cut at {limit}")
        return "".join(pieces)


def run(arguments: argparse.Namespace) -> None:
    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")}
    with in_single_lines():
        max_tokens = checked_count(arguments.max_tokens, "--max-tokens", least=1)
        Sampling.on_host(1, **sampling)  # refuses bad values before the model loads
        if not arguments.temperature and (arguments.top_k or arguments.top_p or arguments.seed is not None):
            warn("--top-k, --top-p and --seed change nothing without a --temperature")
        speaker = _Speaker(open_model(arguments), max_tokens, sampling)
        if arguments.prompt is None:
            speaker.converse(_typed_lines())
        else:
            speaker.answer(arguments.prompt)
    print(speaker.stopwatch, file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    """Each line is a message. Only a terminal is prompted, so that a pipe gets the replies alone."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Type a message. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        if is_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if message := line.removeprefix("\N{BYTE ORDER MARK}").strip():
            yield message
