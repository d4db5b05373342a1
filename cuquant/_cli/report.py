"""`cuquant report`: text for people, or JSON for programs."""

import json
import math
from collections.abc import Sequence
from typing import Any

from .._checkpoints.inventory import open_dataset
from .._display import HEADINGS, figures
from .._formats.schemes import SCHEMES
from .._measure.cost import Cost
from .._measure.dataset import built_in_dataset
from .._measure.hardware import choose_device
from .._measure.layer import ROW_COUNTS
from .._measure.survey import Report, Trial, survey
from .._progress import progress
from .stderr import warn
from .text import by_reason, computed_by, count, paragraphs, table

_WORST = 3  # tensors listed for each scheme
_ADVICE = {
    "half the memory, faster products and little loss": "fp8_block",
    "a quarter of the memory, with the least loss": "nvfp4",
    "a quarter of the memory, with the fastest generation": "int4",
}
_NEXT_STEP = "Try one with `cuquant generate MODEL --scheme NAME`, or measure it with `cuquant report MODEL`."


def run(source: str | None, revision: str | None, schemes: Sequence[str], as_json: bool) -> str:
    dataset = built_in_dataset() if source is None else open_dataset(source, revision, warn)
    device = choose_device()
    with progress(sum(math.prod(tensor.shape) for tensor in dataset.tensors if not tensor.unfit)) as advance:
        report = survey(dataset, schemes, device, advance)
    if as_json:
        return _json(report)
    passed_over = by_reason("Passed over {}:", report.passed_over)
    advice = _advice(report) if source is None else []
    return paragraphs(advice, _heading(report), _summary(report), _worst(report), passed_over)


def _json(report: Report) -> str:
    rows = [
        {
            **trial._asdict(),
            **_fields(Cost.total(costs.values())),
            "layer_speed_ups": dict(zip(ROW_COUNTS, report.speed_ups.get(trial, ()), strict=False)) or None,
            "tensors": [{"name": name, **_fields(cost)} for name, cost in _worst_first(costs)],
        }
        for trial, costs in report.costs.items()
    ]
    document = {
        "source": report.dataset.name,
        "device": report.device.name,
        "why_no_gpu": report.device.why_no_gpu,
        "layer_shape": report.layer,
        "results": [row for row in rows if report.dataset.built_in or not row["hadamard"]],
        "rotated_results": [row for row in rows if row["hadamard"]],
        "passed_over": [{"name": name, "reason": reason} for name, reason in report.passed_over.items()],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _fields(cost: Cost) -> dict[str, Any]:
    names = "values", "bits_per_value", "relative_error", "snr_db", "gigabytes_per_second"
    fields = {name: getattr(cost, name) for name in names}
    return fields if cost.noise else fields | {"snr_db": None}  # JSON has no infinity


def _worst_first(costs: dict[str, Cost]) -> list[tuple[str, Cost]]:
    return sorted(costs.items(), key=lambda item: -item[1].relative_error)


def _advice(report: Report) -> list[str]:
    """For one who has named no tensors and no schemes, and so may not know where to start."""
    if len(report.costs) < 2 * len(SCHEMES):
        return []
    rows = [("for", "take", HEADINGS[0])]
    for wish, scheme in _ADVICE.items():
        cost = Cost.total(report.costs[Trial(scheme, hadamard=False)].values())
        rows.append((wish, scheme, _cells(cost)[0]))
    return ["Which format to take for a model's weights:", *table(rows, "<<>"), _NEXT_STEP]


def _heading(report: Report) -> list[str]:
    costs = next(iter(report.costs.values()))
    values = Cost.total(costs.values()).values
    return [
        f"{report.dataset.name}: {count(len(costs), 'tensor')}, {count(values, 'value')}",
        computed_by(report.device),
    ]


def _summary(report: Report) -> list[str]:
    rows = [("scheme", *HEADINGS, "GB/s", *(f"{m} rows" for m in ROW_COUNTS if report.layer))]
    for trial, costs in report.costs.items():
        total = Cost.total(costs.values())
        speed = total.gigabytes_per_second
        throughput = f"{speed:.0f}" if speed >= 100 else f"{speed:.2f}"
        gains = (f"{gain:.2f}x" for gain in report.speed_ups.get(trial, ()))
        rows.append((_label(trial), *_cells(total), throughput, *gains))
    lines = table(rows, "<" + ">" * (len(rows[0]) - 1))
    if report.layer:
        lines.append(
            "The last two columns: a layer of {} x {} beside bfloat16, in speed.".format(*report.layer)
        )
    return lines


def _worst(report: Report) -> list[str]:
    rows = [
        ("" if rank else _label(trial), *_cells(cost)[1:], name)
        for trial, costs in report.costs.items()
        if len(costs) > 1
        # Where the list would be all of them, only the first is news.
        for rank, (name, cost) in enumerate(_worst_first(costs)[: _WORST if len(costs) > _WORST else 1])
    ]
    return ["Worst tensors:", *table(rows, "<>><")] if rows else []


def _label(trial: Trial) -> str:
    return f"{trial.scheme} after Hadamard" if trial.hadamard else trial.scheme


def _cells(cost: Cost) -> tuple[str, str, str]:
    return figures(cost.bits_per_value, cost.relative_error, cost.snr_db)
