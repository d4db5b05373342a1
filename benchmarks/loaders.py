"""Checks what `convert` says of transformers against transformers itself, on a CPU.

    python -m benchmarks.loaders logits [TYPE ...]  # runs small random models in every scheme
    python -m benchmarks.loaders names [TYPE ...]   # loads every architecture, without its weights

Both need torch, transformers, accelerate and compressed-tensors. Each prints the cases in which transformers
does not read a model rightly, and fails if `convert` did not foresee one.
"""

import argparse
import copy
import math
import sys
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import cuquant
from cuquant._checkpoints.loaders import Effect
from cuquant._checkpoints.options import Options
from cuquant._convert.job import prepare
from cuquant._storage.files import DTYPES, Entry, Writer

RIGHT, FAILS, WRONG = OUTCOMES = "right", "fails", "wrong values"
SCHEMES = {name: name for name in ("fp8_block", "fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4")}
SCHEMES["powers of two"] = cuquant.Scheme("e4m3", (128, 128), "pow2")
SIZES = {"vocab_size": 256, "pad_token_id": 0, "hidden_size": 128, "intermediate_size": 256}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SMALL_MODELS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS | {"layer_types": ["full_attention"] * 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 128, "hidden_size_per_layer_input": 0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
STORED_STACKED = {"qwen3_5_moe_text"}  # as its published weights are, though transformers saves it otherwise
WORST_RIGHT_ERROR = 0.5  # of the logits: rounding activations and experts costs less, and lost scales more
MOST_LAYERS = MOST_EXPERTS = 8


def foreseen(plan):
    effects = {limit.effect for limit in plan.limits if limit.loader == "transformers"}
    if Effect.MISREADS in effects:
        return WRONG
    return FAILS if Effect.FAILS in effects else RIGHT


def with_rounded_layers(original, folder):
    """Copy a model with the converted values, as 4 bits alone move a random Gemma's logits by two thirds.

    Experts that the checkpoint names otherwise keep their own values.
    """
    model, converted = copy.deepcopy(original), cuquant.load_model(folder)
    for name, parameter in model.state_dict().items():
        weight = converted.get(name)
        if isinstance(weight, cuquant.Quantized):
            parameter.copy_(torch.tensor(cuquant.dequantize(weight, "float32")))
    return model


def outcomes_by_logits(model_type, scratch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **SMALL_MODELS[model_type])
    original = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    original.save_pretrained(scratch / "plain", save_original_format=model_type not in STORED_STACKED)
    tokens = torch.arange(1, 17)[None]
    for label, scheme in SCHEMES.items():
        for skip in [], ["layers.0"], ["mlp" if model_type == "llama" else "experts"]:
            folder = scratch / f"{label} {skip}"
            cuquant.convert(scratch / "plain", folder, scheme, skip=skip, loader="cuquant")
            plan = prepare(str(scratch / "plain"), Options(scheme, skip, loader="cuquant"), print).plan
            want = with_rounded_layers(original, folder)(tokens).logits.float()
            try:
                model, problems = type(original).from_pretrained(folder, output_loading_info=True)
                error = (model(tokens).logits.float() - want).norm() / want.norm()
                outcome = RIGHT if error < WORST_RIGHT_ERROR and not any(problems.values()) else WRONG
            except Exception:
                outcome = FAILS
            yield f"{label}, skipping {skip}", outcome, foreseen(plan)


def architectures():
    """Give each model type its fullest class."""
    tasks = "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "MASKED_LM"
    classes = {}
    for task in tasks:
        for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes.setdefault(model_type, names if isinstance(names, str) else names[0])
    return classes


def shrunk(settings):
    """Keep the first layers and experts. Zamba's shared blocks come too late for that."""
    layers = settings.get("num_hidden_layers")
    is_deep = (
        isinstance(layers, int) and layers > MOST_LAYERS and "zamba" not in settings.get("model_type", "")
    )
    for key, value in settings.items():
        if isinstance(value, dict):
            shrunk(value)
        elif is_deep and isinstance(value, list) and len(value) == layers:
            settings[key] = value[:MOST_LAYERS]
        elif is_deep and key == "num_hidden_layers":
            settings[key] = MOST_LAYERS
        elif key in ("num_experts", "num_local_experts", "n_routed_experts") and isinstance(value, int):
            settings[key] = min(value, MOST_EXPERTS)
    return settings


def save_headers(model, folder):
    """Write a model whose weights are a hole in a sparse file."""
    tensors = {name: x for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: tuple(x.shape) for name, x in revert_weight_conversion(model, tensors).items()}
    entries = {name: Entry("BF16", shape, 2 * math.prod(shape)) for name, shape in shapes.items()}
    with (folder / "model.safetensors").open("wb") as stream:
        Writer(stream, entries, {})
        stream.truncate(stream.tell() + sum(entry.size for entry in entries.values()))
    model.config.architectures = [type(model).__name__]
    (folder / "config.json").write_text(model.config.to_json_string(use_diff=False))
    return entries


def unmatched_names(model, entries, quantization=None):
    """Load these tensors on the meta device, and collect the names that found no partner."""
    config = copy.deepcopy(model.config)
    if quantization:
        config.quantization_config = quantization
    tensors = {
        name: torch.empty(entry.shape, dtype=getattr(torch, DTYPES[entry.dtype].name), device="meta")
        for name, entry in entries.items()
    }
    options = {"device_map": {"": "meta"}, "dtype": torch.bfloat16, "output_loading_info": True}
    steps_that_need_values = dict.fromkeys(["set_use_kernels", "_initialize_missing_keys"], mock.DEFAULT)
    with mock.patch.multiple(transformers.PreTrainedModel, **steps_that_need_values):
        _, problems = type(model).from_pretrained(None, config=config, state_dict=tensors, **options)
    return {*problems["missing_keys"], *problems["unexpected_keys"]}


def outcomes_by_names(model_type, scratch):
    try:
        config = transformers.AutoConfig.for_model(model_type)
        with torch.device("meta"):
            model = getattr(transformers, architectures()[model_type])(
                config.from_dict(shrunk(config.to_dict()))
            )
        unmatched_when_plain = unmatched_names(model, save_headers(model, scratch))
    except Exception:
        print(f"{model_type}: cannot be built from its default config, once that is shrunk")
        return
    for scheme, device in ("fp8_block", "GPU"), ("fp8_block", "CPU"), ("fp8_row", "CPU"), ("mxfp4", "CPU"):
        plan = prepare(str(scratch), Options(scheme), print).plan
        if not plan.converted:
            continue
        # It is this check that makes transformers dequantize where there is no GPU.
        as_on_gpu = mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment")
        try:
            with as_on_gpu if device == "GPU" else nullcontext():
                entries = plan.entries(plan.source.tensors)
                unmatched = unmatched_names(model, entries, plan.config["quantization_config"])
            outcome = WRONG if unmatched - unmatched_when_plain else RIGHT
        except Exception:
            outcome = FAILS
        yield f"{scheme} as on a {device}", outcome, foreseen(plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["logits", "names"])
    parser.add_argument("types", nargs="*", metavar="TYPE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    by_logits = arguments.check == "logits"
    outcomes = outcomes_by_logits if by_logits else outcomes_by_names
    cases = surprises = 0
    for model_type in arguments.types or (SMALL_MODELS if by_logits else architectures()):
        with tempfile.TemporaryDirectory() as scratch:
            for case, outcome, expected in outcomes(model_type, Path(scratch)):
                is_surprise = OUTCOMES.index(outcome) > OUTCOMES.index(expected)
                cases, surprises = cases + 1, surprises + is_surprise
                if (outcome, expected) != (RIGHT, RIGHT):
                    mark = " UNFORESEEN" if is_surprise else ""
                    print(f"{model_type}, {case}: {outcome} (convert says: {expected}){mark}", flush=True)
    print(f"transformers {transformers.__version__}: {cases} cases, {surprises} unforeseen")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
