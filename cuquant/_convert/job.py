"""A conversion from its options to its files, for the function and the command alike."""

from pathlib import Path
from typing import NamedTuple

from .._checkpoints.conversion import Conversion
from .._checkpoints.errors import ModelError, Warn
from .._checkpoints.options import Options
from .._checkpoints.planning import plan_for
from .._checkpoints.source import open_source
from .._checkpoints.values import Values
from .._checkpoints.write import Advance, Put, write_model
from .._measure.hardware import Device
from .._models.config import parse_config
from .calibration import calibrate_model
from .folding import with_rotations_folded
from .held_out import Divergences
from .samples import Samples, sampled, sequences_in
from .tensors import checked_config


class Outcome(NamedTuple):
    errors: dict[str, float]  # relative, of each converted tensor
    divergences: Divergences | None  # if it was calibrated


class Job(NamedTuple):
    plan: Conversion
    samples: Samples | None

    @property
    def size(self) -> int:
        """The bytes that `run` advances by in all."""
        return sum(stored.size for stored in self.plan.source.tensors.values())

    def run(self, device: Device, folder: Path, advance: Advance) -> Outcome:
        divergences = None

        def calibrate(values: Values, put: Put) -> None:
            nonlocal divergences
            assert self.samples
            try:
                divergences = calibrate_model(self.plan, self.samples, device, values, put)
            except MemoryError:
                raise ModelError(
                    f"{self.plan.source.name}: out of memory while calibrating on "
                    f"{self.samples.windows.size} tokens; nothing was written. A shorter text needs less"
                ) from None

        errors = write_model(self.plan, device, folder, advance, calibrate if self.samples else None)
        return Outcome(errors, divergences)


def prepare(name: str, options: Options, warn: Warn) -> Job:
    """Check all that can be checked without the weights' values."""
    options.check()
    sequences = None if options.calibration is None else sequences_in(options.calibration)
    must_know_model = options.rotate or sequences is not None
    may_be_quantized = options.requantize or options.scheme == "bfloat16"
    source = open_source(
        name, options.revision, may_be_quantized, warn, parse_config if must_know_model else None
    )
    samples = None
    if must_know_model:
        config = checked_config(source)
        if sequences is not None:
            samples = sampled(sequences, source, config, warn)
        if options.rotate:
            source = with_rotations_folded(source, config)
    return Job(plan_for(source, options, warn), samples)
