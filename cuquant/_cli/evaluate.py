"""`cuquant evaluate`: a model's perplexity, and its divergence from a baseline."""

import argparse
import json
import math

from .._display import columns
from .._models.arguments import checked_count
from .._models.evaluation import Evaluation
from .._models.model import Model
from .._models.text import read_text
from .models import in_single_lines, open_model
from .stderr import warn


def run(arguments: argparse.Namespace) -> str:
    with in_single_lines():
        window, text = checked_count(arguments.window, "--window", least=2), read_text(arguments.text)
        evaluation = open_model(arguments).evaluate(text, _baseline(arguments), window=window)
    return _as_json(evaluation) if arguments.json else _as_table(evaluation)


def _baseline(arguments: argparse.Namespace) -> Model | None:
    if arguments.baseline is not None:
        return Model(arguments.baseline, dtype=arguments.dtype)
    if not (arguments.scheme or arguments.head or arguments.cache):
        return None
    try:
        return Model(arguments.model, dtype=arguments.dtype, revision=arguments.revision)
    except MemoryError:  # which may well be why it is quantized
        warn("the model as it is stored does not fit beside this one, so there is no baseline")
        return None


def _as_json(evaluation: Evaluation) -> str:
    """JSON has no NaN or infinity."""
    figures = evaluation._asdict().items()
    return json.dumps(
        {name: None if x is None or not math.isfinite(x) else x for name, x in figures}, indent=2
    )


def _as_table(evaluation: Evaluation) -> str:
    rows = [("tokens", f"{evaluation.tokens:,}", ""), ("perplexity", f"{evaluation.perplexity:.2f}", "")]
    if evaluation.kl is not None:
        rows.append(("KL", f"{evaluation.kl:.4f}", "nats a token, from the baseline"))
        rows.append(
            ("agreement", f"{evaluation.agreement:.1%}", "of the likeliest tokens are the baseline's")
        )
    return "\n".join(columns(rows, "<><"))
