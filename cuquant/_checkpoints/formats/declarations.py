"""Where a model declares its format. Tools write that in several places, and not always alike."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config import sections
from ..contents import CONFIG, SETTINGS_FILES, read_json
from .settings import Settings, is_same

KEYS = "quantization_config", "compression_config", "quantization"
# No tensor's dtype or shape would show which of two places is right about these.
_MUST_AGREE = (
    *("checkpoint_format", "format", "packing_format", "pack_method", "weight_scale_semantics"),
    *("swap_weight_nibbles", "checkpoint_weight_scale_layout"),
)


def mentions(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """List each key that speaks of quantization, in the model or in a part of it, with its value."""
    return [(key, section[key]) for section in sections(config) for key in KEYS if section.get(key)]


def declared(folder: Path, config: dict[str, Any]) -> Settings | None:
    """Join all that is said of the method that is named first. Loaders too prefer config.json."""
    declarations = list(_declarations(folder, config))
    if not declarations:
        return None
    joined, *others = declarations
    for other in others:
        if is_same(method_of(other), method_of(joined)):
            joined = _joined(joined, other)
    return joined


def method_of(settings: Settings) -> Any:
    """ModelOpt may name only its algorithm."""
    return settings.values.get("quant_method") or ("modelopt" if "quant_algo" in settings.values else None)


def _declarations(folder: Path, config: dict[str, Any]) -> Iterator[Settings]:
    for key, values in mentions(config):
        if isinstance(values, dict) and values.keys() & {"quant_method", "quant_algo"}:
            yield _flattened(Settings(f"{folder / CONFIG}: {key}.", values))
    for name, method in SETTINGS_FILES.items():
        if (folder / name).is_file():
            values = read_json(folder / name)
            named = {"quant_method": values.get("method", method)} | values
            yield _flattened(Settings(f"{folder / name}: ", named))


def _flattened(settings: Settings) -> Settings:
    """ModelOpt's own file has the settings under `quantization`."""
    outer = {key: value for key, value in settings.values.items() if key != "quantization"}
    return _joined(Settings(settings.where, outer), settings.within("quantization"))


def _joined(first: Settings, second: Settings) -> Settings:
    """Add to `first` whatever it leaves out, or leaves empty, and `second` has."""
    for key in _MUST_AGREE:
        if first.has(key) and second.has(key) and not is_same(first.values[key], second.values[key]):
            raise second.refuse(key, f"the same as {first.place(key)}, {first.values[key]!r}")
    added = {
        key: value
        for key, value in second.values.items()
        if not first.has(key) or (value and not first.values[key])
    }
    places = {key: second.elsewhere.get(key, second.where) for key in added}
    return Settings(first.where, {**first.values, **added}, {**first.elsewhere, **places})
