"""Batches, chunks, sampling, stops, and the cache of a conversation."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuquant import Model
from cuquant._models.batches import Buckets, similar_lengths

from .exact import exact_logits
from .makers import random_ids, tensors_of, write_model

PROMPT = random_ids(30).tolist()


def shortfalls(tensors, prompt, reply):
    """How far each token's exact logit is below the best, in standard deviations."""
    logits = exact_logits(tensors, prompt + reply)[len(prompt) - 1 : -1]
    return (logits.max(1) - logits[np.arange(len(reply)), reply]) / logits.std()


def fed_by(model, call):
    """The shapes of the passes that a call makes."""
    with mock.patch.object(model._runner, "advance", wraps=model._runner.advance) as advance:
        call()
    return [each.args[1].tokens.shape for each in advance.call_args_list]


@pytest.fixture(scope="module")
def model():
    return Model(tensors_of("mistral"), np)


@pytest.mark.sampled("jax")
@pytest.mark.parametrize(
    ("family", "cache"), [("mistral", None), ("gpt_oss", None), ("qwen3_moe", "int8_row")]
)
def test_a_batch_of_any_lengths_takes_the_likeliest_tokens(xp, family, cache):
    tensors = tensors_of(family, dtype="bfloat16")
    model, prompts = Model(tensors, xp, cache=cache), [random_ids(n, seed=n).tolist() for n in (3, 70, 1)]
    replies = model.generate(prompts, 12)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply) == 12
        assert np.quantile(shortfalls(tensors, prompt, reply), 0.8) < 0.1
    assert model.generate(prompts, 12) == replies


def test_a_conversation_goes_on_from_its_cache(xp):
    tensors = tensors_of("qwen3", dtype="bfloat16")
    model, history = Model(tensors, xp), PROMPT[:9]
    for turn in range(3):
        reply = model.generate(history, 9)
        assert shortfalls(tensors, history, reply).max() < 0.15
        history = history + reply[: 9 - 4 * turn] + PROMPT[turn : turn + 3]


def test_only_the_new_part_of_a_conversation_is_read(model):
    longer = PROMPT + model.generate(PROMPT, 5) + [7, 8]
    assert fed_by(model, lambda: model.generate(longer, 2)) == [(1, 3), (1, 1)]
    # A repeated call, and one with a seed, must not depend on what came before.
    assert fed_by(model, lambda: model.generate(longer, 1)) == [(1, 37)]
    assert fed_by(model, lambda: model.generate([*longer, 9], 1, seed=0)) == [(1, 38)]


def test_a_conversation_outgrows_its_cache(model):
    longer = PROMPT + model.generate(PROMPT, 5) + random_ids(100).tolist()
    assert shortfalls(tensors_of("mistral"), longer, model.generate(longer, 20)).max() == 0


def test_streams_that_overlap_or_are_dropped_disturb_nothing(xp):
    model = Model(tensors_of("qwen3", dtype="bfloat16"), xp)
    prompts = PROMPT[:9], PROMPT[3:10]
    alone = [model.generate(prompt, 10) for prompt in prompts]
    next(model.stream(PROMPT[5:9], 10))
    together = zip(*(model.stream(prompt, 10) for prompt in prompts), strict=True)
    assert list(together) == list(zip(*alone, strict=True))


def test_each_sequence_ends_at_its_own_stop(model, tmp_path):
    prompts = [PROMPT, PROMPT[:4]]
    first, second = model.generate(prompts, 10)
    stop = [first[3], second[6]]
    expected = [reply[: min(map(reply.index, {*reply} & {*stop}))] for reply in (first, second)]
    assert model.generate(prompts, 10, stop=stop) == expected

    folder = write_model(tmp_path / "model", tensors_of("mistral", eos_token_id=stop[0]))
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{stop[1]}]}}')
    stopping = Model(folder, np)
    assert stopping.generate(prompts, 10) == expected
    assert list(stopping.stream(PROMPT, 10)) == expected[0]
    assert stopping.generate(prompts, 10, stop=()) == [first, second]


def test_sampling_follows_temperature_then_top_k_then_top_p(model):
    logits = exact_logits(tensors_of("mistral"), [5, 6])[-1] / 0.5
    best = np.argsort(-logits)[:8]
    shares = np.exp(logits[best]) / np.exp(logits[best]).sum()
    shares *= np.cumsum(shares) - shares < 0.8
    drawn = model.generate([[5, 6]] * 1000, 1, temperature=0.5, top_k=8, top_p=0.8, seed=0)
    counts = np.bincount(np.ravel(drawn), minlength=len(logits))[best]
    assert counts[shares > 0].sum() == 1000
    assert abs(counts / 1000 - shares / shares.sum()).max() < 0.04


def test_a_seed_repeats_and_no_seed_does_not(xp):
    model = Model(tensors_of("qwen3", dtype="bfloat16"), xp)
    texts = [
        tuple(model.generate(PROMPT[:9], 16, temperature=1.5, seed=seed)) for seed in (1, 2, None, None, 1)
    ]
    assert texts[0] == texts[-1]
    assert len(set(texts)) == 4


def test_results_have_the_form_of_their_prompts(model):
    reply = model.generate(PROMPT, 3)
    assert model.generate(np.array(PROMPT), 3) == model.generate(tuple(PROMPT), 3) == reply
    assert model.generate(np.array([PROMPT]), 3) == [reply]
    assert {type(token) for token in reply} == {int}
    assert (model.generate([], 3), model.generate([PROMPT], 0)) == ([], [[]])


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=5), st.booleans(), st.data())
def test_chunks_feed_each_new_token_at_its_position(lengths, are_exact, data):
    buckets, sequences = Buckets(4096, are_exact), [range(1, length + 1) for length in lengths]
    cached = data.draw(st.integers(0, lengths[0] - 1)) if len(lengths) == 1 else 0
    chunks = buckets.chunks(sequences, buckets.rows(len(lengths)), cached)
    for row, length in enumerate(lengths):
        tokens = np.concatenate([chunk.tokens[row] for chunk in chunks])
        positions = np.concatenate(
            [chunk.lengths[row] + np.arange(-chunk.tokens.shape[1], 0) for chunk in chunks]
        )
        assert (tokens == np.maximum(positions + 1, 0)).all()
        assert (positions == np.arange(length - len(positions), length)).all()
        assert positions[0] <= cached
    widths = [chunk.tokens.shape[1] for chunk in chunks]
    assert are_exact or set(widths) <= {16, 64, 256, 1024, 4096}
    assert sum(widths) <= 2 * (max(lengths) - cached) + 16


def test_logits_with_a_nan_are_an_error_and_spoil_no_later_call(xp):
    tensors = tensors_of("mistral", num_hidden_layers=1)
    tensors["model.embed_tokens.weight"][5] = np.nan
    model = Model(tensors, xp)
    sound = model.generate([1, 2, 3], 3)
    with pytest.raises(ValueError, match="logits hold a NaN"):
        model.generate([[1, 2, 3], [1, 5, 3]], 3)
    with pytest.raises(ValueError, match="logits hold a NaN"):
        next(model.stream([1, 5, 3], 3, temperature=1, top_p=0.5))
    assert model.generate([1, 2, 3], 3) == sound


def test_one_long_prompt_does_not_pad_many_short_ones():
    assert list(similar_lengths([5, 900, 40])) == [[1, 2, 0]]
    assert [len(batch) for batch in similar_lengths([10] * 300 + [8000])] == [2, 256, 43]


def test_new_lengths_and_batch_sizes_compile_nothing_in_jax():
    import jax.numpy as jnp

    model = Model(tensors_of("qwen3", num_hidden_layers=1), jnp)
    for count, length in (3, 5), (4, 16), (3, 29):
        model.generate(random_ids(count, length), 3)
    assert model._runner._advance._cache_size() == 2  # a chunk and a step


def test_a_step_is_one_graph_on_the_gpu(cupy):
    model = Model(tensors_of("gpt_oss", dtype="bfloat16"), cupy, scheme="mxfp4")
    reply = model.generate(PROMPT[:9], 20)
    model.generate(PROMPT[2:9], 2)  # captures the prompt's chunk too
    with cupy.cuda.Stream(non_blocking=True):
        assert fed_by(model, lambda: model.generate(PROMPT[1:9], 20)) == []
        assert model.generate(PROMPT[:9], 20) == reply
