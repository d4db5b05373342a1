"""`cuquant convert`: a Hugging Face model as a block-FP8 checkpoint."""

from collections.abc import Sequence

from ..._measure.hardware import choose_device
from .destination import check_destination, creating
from .plan import make_plan
from .summary import listing, summary
from .write import write_model


def convert_model(source: str, destination: str, skip: Sequence[str], dry_run: bool) -> str:
    """Returns what to print."""
    path = check_destination(destination)  # before any download
    plan = make_plan(source, skip)
    if dry_run:
        return listing(plan, path)
    device = choose_device()
    with creating(path, plan.size) as draft:
        errors = write_model(plan, device, draft)
    return summary(plan, path, device, errors)
