"""The public class."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._api.tokens import Sampling
from .._backends.moves import name_of
from .._checks import check_choice
from .._formats.dtypes import float_dtype
from .._formats.schemes import SCHEMES, Scheme
from .._measure.hardware import choose_device
from .._progress import progress
from .._spec import Array
from .arguments import checked_count, checked_ids, checked_stop, is_listed
from .assembly import assemble
from .caches import cache_format
from .chat import Messages, checked_messages
from .evaluation import Evaluation, Scores, windows_of
from .generation import Generation, Request
from .memory import explaining_cache
from .runners import runner_for
from .schemes import choose_schemes
from .source import Source

_IDS_AT_A_TIME = 1 << 16  # of a text that is evaluated


class Model:
    """A language model to generate with, chat with and evaluate, quantized or not.

    It runs the families llama, mistral, qwen2, qwen3, qwen3_moe and gpt_oss.

    Parameters
    ----------
    source : str, path or mapping
        A folder or a name on Hugging Face, in any format that `load_model` reads. Or a mapping of tensors
        that has a ``config``, as the result of `load_model` does.
    namespace : {numpy, cupy, jax.numpy}, optional
        By default CuPy where it has a GPU, and else NumPy.
    scheme : str or Scheme, optional
        Quantize the linear layers and experts of a plain model, each as it loads.
    head, cache : str or Scheme, optional
        Schemes for the output layer and for the KV cache. A 4-bit cache is rotated.
    dtype : dtype, optional
        Of activations and plain weights; by default the model's.
    revision : str, optional
        As for `load_model`.
    mesh : jax.sharding.Mesh, optional
        One axis of devices, over which heads, inner widths and experts are sharded.

    Raises
    ------
    ValueError
        If a setting or a tensor would change the result and is not implemented, or if a scheme is given for
        weights that are quantized already.
    MemoryError
        If the model does not fit. The message has the bytes that it needs, and a scheme that would fit.

    Examples
    --------
    >>> model = cuquant.Model("HuggingFaceTB/SmolLM2-135M-Instruct", scheme="int8_row")  # doctest: +SKIP
    >>> print(model.chat("Why is the sky blue?"))  # doctest: +SKIP
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        namespace: Any = None,
        *,
        scheme: str | Scheme | None = None,
        head: str | Scheme | None = None,
        cache: str | Scheme | None = None,
        dtype: Any = None,
        revision: str | None = None,
        mesh: Any = None,
    ) -> None:
        xp = choose_device().xp if namespace is None else namespace
        name_of(xp)
        for name, value in ("scheme", scheme), ("head", head), ("cache", cache):  # before any download
            if not isinstance(value, Scheme | None):
                check_choice(f"{name}, unless it is None or a Scheme,", value, SCHEMES)
        dtype = None if dtype is None else float_dtype(dtype, "dtype")

        self._source = Source(source, xp, revision)
        self._config = self._source.config
        self._stop = self._source.stop_tokens()
        dtype = dtype or self._source.dtype()
        self._runner = runner_for(xp, self._config, cache_format(self._config, cache, dtype), mesh)
        self._summary = assemble(
            self._source, self._runner, choose_schemes(self._config, scheme, head), dtype
        )
        self._generation = Generation(self._runner)
        self._source.forget_tensors()

    def generate(
        self,
        prompts: Any,
        max_tokens: int = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Any:
        """Continue a prompt, or a list of prompts of any lengths as a batch.

        Parameters
        ----------
        prompts : str or list of int, or a list of those
        max_tokens : int
            The most to add. With the prompt's, they must fit in the model's context.
        temperature : float
            Divides the logits. 0 takes the likeliest token.
        top_k : int, optional
            Then keep only so many of the likeliest tokens,
        top_p : float, optional
            and of those the fewest whose probabilities add up to this.
        seed : int, optional
            The same seed gives the same text. By default each call draws anew.
        stop : list of int, optional
            The ids that end a sequence, and are left out of it. By default they are the model's own.
            ``()`` means none.

        Returns
        -------
        str or list of int, or a list of those
            Each continuation alone, in the form of its prompt.
        """
        is_batch = is_listed(prompts) and (
            not len(prompts) or isinstance(prompts[0], str) or is_listed(prompts[0])
        )
        given = list(prompts) if is_batch else [prompts]
        request = self._request(given, max_tokens, temperature, top_k, top_p, seed, stop)
        replies = [
            "".join(self._source.tokenizer.decode(reply, after=ids)) if isinstance(prompt, str) else reply
            for prompt, ids, reply in zip(
                given, request.prompts, self._generation.complete(request), strict=True
            )
        ]
        return replies if is_batch else replies[0]

    def stream(
        self,
        prompt: str | Sequence[int] | Messages,
        max_tokens: int = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[Any]:
        """Continue one prompt piece by piece, or reply to a list of messages. The options are `generate`'s.

        Returns
        -------
        iterator of str or of int
            Ids for a prompt of ids, and else text.
        """
        given: Any = prompt
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        request = self._request(
            [self._source.chat_prompt(checked_messages(given)) if is_chat else prompt],
            max_tokens,
            temperature,
            top_k,
            top_p,
            seed,
            stop,
        )
        ids = self._generation.stream(request)
        if is_chat:
            return self._source.chat_reply(ids)
        if isinstance(prompt, str):
            return self._source.tokenizer.decode(ids, after=request.prompts[0])
        return ids

    def chat(
        self,
        messages: str | Messages,
        max_tokens: int = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> str:
        """Reply through the model's own chat template. The options are `generate`'s.

        Parameters
        ----------
        messages : str or list of dict
            A question, or the whole conversation as ``{"role": ..., "content": ...}``. If that goes on from
            the last call's, and no seed is given, only its new part is read.
        """
        pieces = self.stream(
            checked_messages(messages),
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
        )
        return "".join(pieces)

    def logits(self, tokens: Any) -> Array:
        """Score what may follow each token of a matrix of ids.

        Returns
        -------
        array
            float32 ``(batch, T, vocabulary)``, on the model's device.
        """
        ids = checked_ids(tokens, "tokens", self._config.vocabulary, rank=2)
        self._check_length(ids.shape[1], f"tokens has rows of {ids.shape[1]}")
        with self._runner.current(), explaining_cache(self._runner, max(len(ids), 1), ids.shape[1]):
            if not ids.size:
                return self._runner.put(np.zeros((*ids.shape, self._config.vocabulary), np.float32))
            return self._runner.logits(ids)

    def evaluate(
        self, text: str | Sequence[int], baseline: "Model | None" = None, *, window: int = 512
    ) -> Evaluation:
        """Measure how well the model predicts a text.

        Parameters
        ----------
        text : str or list of int
        baseline : Model, optional
            One with the same tokenizer, such as the model before it was quantized.
        window : int
            The text is cut into windows of so many tokens, which do not overlap. The first of each is not
            scored.

        Returns
        -------
        named tuple
            The count of `tokens` that were scored, and their `perplexity`. With a baseline, also the mean
            `kl` divergence from it in nats, and the `agreement` of their likeliest tokens, from 0 to 1.
        """
        window = checked_count(window, "window", least=2)
        self._check_baseline(baseline)
        if not isinstance(text, str) and not is_listed(text):
            raise TypeError(f"text must be a string or a list of token ids, got {type(text).__name__}")
        runner, scores = self._runner, Scores()
        unit = " characters" if isinstance(text, str) else " tokens"
        with runner.current(), progress(len(text), unit) as advance:
            for ids in windows_of(self._pieces(text), window, advance):
                for model in self, baseline or self:
                    model._check_length(len(ids), f"window is {window}")
                expected = None if baseline is None else runner.put(baseline.logits([ids])[0, :-1])
                scores.add(self.logits([ids])[0, :-1], runner.put(np.array(ids[1:], np.int32)), expected)
        return scores.evaluation()

    def __repr__(self) -> str:
        return self._summary.text()

    def _repr_html_(self) -> str:
        return self._summary.html()

    def _request(
        self,
        prompts: list[Any],
        max_tokens: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop: Iterable[int] | None,
    ) -> Request:
        max_tokens = checked_count(max_tokens, "max_tokens", least=0)
        sampling = Sampling.on_host(
            len(prompts), temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        stop = self._stop if stop is None else checked_stop(stop, self._config.vocabulary)
        ids = [self._prompt_ids(prompt, max_tokens) for prompt in prompts]
        return Request(ids, max_tokens, stop, sampling, is_seeded=seed is not None)

    def _prompt_ids(self, prompt: Any, max_tokens: int) -> list[int]:
        if not isinstance(prompt, str) and not is_listed(prompt):
            raise TypeError(f"a prompt must be a string or a list of token ids, got {type(prompt).__name__}")
        ids = self._source.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not len(ids):
            raise ValueError("a prompt must have at least one token, got an empty one")
        self._check_length(
            len(ids) + max_tokens, f"a prompt has {len(ids)} tokens and max_tokens is {max_tokens}"
        )
        checked: list[int] = checked_ids(ids, "a prompt", self._config.vocabulary).tolist()
        return checked

    def _check_length(self, length: int, cause: str) -> None:
        context = self._config.rope.context
        if length > context:
            raise ValueError(f"a sequence must fit in the model's context of {context} tokens, but {cause}")

    def _check_baseline(self, baseline: object) -> None:
        if not isinstance(baseline, Model | None):
            raise TypeError(f"baseline must be a Model or None, got {type(baseline).__name__}")
        if baseline and baseline._config.vocabulary != self._config.vocabulary:
            own, other = self._config.vocabulary, baseline._config.vocabulary
            raise ValueError(
                f"baseline must have this model's vocabulary of {own} tokens, got one of {other}"
            )

    def _pieces(self, text: Any) -> Iterator[tuple[list[int], int]]:
        """Give a text's ids a piece at a time, each with its length in the text."""
        if isinstance(text, str):
            yield from self._source.tokenizer.encode_in_pieces(text)
            return
        for start in range(0, len(text), _IDS_AT_A_TIME):
            ids = checked_ids(text[start : start + _IDS_AT_A_TIME], "text", self._config.vocabulary)
            yield ids.tolist(), len(ids)
