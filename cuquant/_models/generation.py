"""The loop that feeds prompts and collects what follows them, for any runner."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from .._api.tokens import Sampling
from .._reference.sampling import NO_TOKEN
from .batches import similar_lengths
from .layers import Batch
from .memory import explaining_cache
from .runners.base import Decoder, Runner, map_tensors


class Request(NamedTuple):
    prompts: list[list[int]]
    max_tokens: int
    stop: Collection[int]
    sampling: Sampling  # on the host, with a row for each prompt
    is_seeded: bool


class _Idle(NamedTuple):
    """A decoder that has finished, and what its cache holds if it ran one sequence."""

    decoder: Decoder
    prompt: list[int]
    reply: list[int]


class Generation:
    """It keeps the last decoder: for its memory, for any graph, and for the next turn of a conversation."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._idle: deque[_Idle] = deque(maxlen=1)  # a call takes it out, so calls that overlap share nothing

    def complete(self, request: Request) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in request.prompts]
        for indices in similar_lengths([len(prompt) for prompt in request.prompts]):
            unfinished = dict(enumerate(indices))
            with closing(self._steps(request, indices)) as steps:
                for tokens in steps:
                    unfinished = {
                        row: index for row, index in unfinished.items() if tokens[row] not in request.stop
                    }
                    if not unfinished:
                        break
                    for row, index in unfinished.items():
                        replies[index].append(_checked(tokens[row]))
        return replies

    def stream(self, request: Request) -> Iterator[int]:
        """Continue the first prompt."""
        with closing(self._steps(request, [0])) as steps:
            tokens = (_checked(step[0]) for step in steps)
            yield from takewhile(lambda token: token not in request.stop, tokens)

    def _steps(self, request: Request, indices: list[int]) -> Generator[list[int], None, None]:
        """Run some of the prompts as a batch, and give the tokens of each step."""
        if not request.max_tokens:
            return
        runner, prompts = self._runner, [request.prompts[index] for index in indices]
        rows, length = runner.buckets.rows(len(prompts)), max(map(len, prompts)) + request.max_tokens
        sampling = map_tensors(lambda setting: setting[np.resize(indices, rows)], request.sampling)
        reply: list[int] = []
        with explaining_cache(runner, rows, length):
            with runner.current():
                decoder, cached = self._decoder(prompts, rows, length, request.is_seeded)
            chunks = runner.buckets.chunks(prompts, rows, cached)
            # A caller that has seen enough closes this generator, which leaves the decoder sound.
            with (
                suppress(GeneratorExit),
                closing(_drawn(runner, decoder, chunks, sampling, request.max_tokens)) as steps,
            ):
                for tokens in steps:
                    reply.append(tokens[0])
                    yield tokens
        self._idle.append(_Idle(decoder, prompts[0] if rows == 1 else [], reply))

    def _decoder(
        self, prompts: list[list[int]], rows: int, length: int, is_seeded: bool
    ) -> tuple[Decoder, int]:
        """Find a decoder with room for `length` tokens, and count the prompt's that it holds already."""
        capacity = self._runner.buckets.capacity(rows, length)
        idle = self._take_idle()
        if idle and idle.decoder.rows == rows:
            # Cached keys differ from fresh ones in their last bits, and a seed must give the same text.
            cached = 0 if is_seeded else _cached_tokens(idle, prompts[0])
            if cached and length <= idle.decoder.capacity:
                return idle.decoder, cached
            if idle.decoder.capacity == capacity:
                return idle.decoder, 0
        del idle  # its memory serves the new one
        return self._runner.decoder(rows, capacity), 0

    def _take_idle(self) -> _Idle | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def _checked(token: int) -> int:
    if token == NO_TOKEN:
        raise ValueError(
            "the model's logits hold a NaN: either a weight is not finite, or an activation overflowed. "
            "If the model runs in float16, give it the dtype bfloat16"
        )
    return token


def _cached_tokens(idle: _Idle, prompt: list[int]) -> int:
    """Only a prompt that extends the last one keeps the cache, so a repeated call does the same work."""
    known = len(idle.prompt)
    if not 0 < known < len(prompt) or prompt[:known] != idle.prompt:
        return 0
    # The reply's last token was drawn and not fed, and the prompt's last must be fed for its logits.
    pairs = zip(idle.reply[:-1], prompt[known:-1], strict=False)
    return known + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _drawn(
    runner: Runner, decoder: Decoder, chunks: list[Batch], sampling: Sampling, count: int
) -> Generator[list[int], None, None]:
    """Give the tokens that the prompts lead to, and then those of each step, while the device runs ahead."""
    on_their_way: deque[Callable[[], list[int]]] = deque()
    try:
        with runner.current():
            decoder.start(chunks, sampling)
            first = decoder.fetch()
        yield first()  # before any step is compiled or captured
        for remaining in range(count - 1, 0, -1):
            with runner.current():
                while len(on_their_way) < min(remaining, runner.steps_ahead + 1):
                    decoder.step()
                    on_their_way.append(decoder.fetch())
            yield on_their_way.popleft()()
    finally:
        with runner.current():
            decoder.finish()
