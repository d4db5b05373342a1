"""The keys of a quantization config that no format honours: those that are harmless, and those refused.

They come from the sources of transformers, compressed-tensors, ModelOpt, GPTQModel, AutoAWQ, AutoRound,
Quark, vLLM and SGLang. Each format's module has the keys that it honours.
"""

_ORIGIN = ("quant_method", "method", "producer", "provider", "meta", "autoround_version")
_NAMES_AND_SIZES = ("model_name_or_path", "model_file_base_name", "global_compression_ratio")
# The tensors show which layers are quantized.
_CHOICE_OF_LAYERS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules", "lm_head"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "to_quant_block_names", "quant_block_list"),
    *("lm_head_quantized", "regex_config", "supported_types", "packed_modules_mapping"),
    *("module_name_preceding_first_block", "fp8_channelwise_layers"),
)
_ACTIVATIONS = (
    *("activation", "activation_scheme", "activation_scale_ub", "input_activations", "output_activations"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    *("static_attention_dtype", "static_attention_granularity", "attention_quant_algo", "index_k_quant_type"),
)
_CACHE = (
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers", "kv_cache_schema_version"),
    *("kv_cache_deployment_supported", "static_kv_dtype", "static_kv_granularity"),
    *("total_num_heads", "total_num_kv_heads"),
)
# These chose the codes, and do not change how they are read.
_CALIBRATION = (
    *("dataset", "tokenizer", "nsamples", "seqlen", "model_seqlen", "batch_size", "pad_token_id", "seed"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse"),
    *("cache_block_outputs", "observer", "observer_kwargs", "hessian", "fallback", "gptaq", "foem"),
    *("iters", "lr", "minmax_lr", "amp", "gradient_accumulate_steps", "train_bs", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "use_quant_input"),
)
_KERNELS = (
    *("backend", "vllm_backend", "sglang_backend", "dequantize", "run_compressed", "use_optimized_inference"),
    *("disable_exllama", "use_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "expert_layout"),
)
# A tensor's own dtype, shape or presence says the same.
_SHOWN_BY_TENSORS = ("scale_dtype", "zp_dtype", "scale_fmt", "scales_2d", "pre_quant_scale")

HARMLESS = frozenset(
    (
        *(*_ORIGIN, *_NAMES_AND_SIZES, *_CHOICE_OF_LAYERS, *_ACTIVATIONS, *_CACHE),
        *(*_CALIBRATION, *_KERNELS, *_SHOWN_BY_TENSORS),
    )
)

# Why each must be null, false or empty.
REFUSED = {
    **dict.fromkeys(
        ("rotation", "transform_config", "rotation_config", "rotation_configs"),
        "rotated weights are not those of the model",
    ),
    **dict.fromkeys(("hadamard_config", "spinquant_config"), "rotated weights are not those of the model"),
    **dict.fromkeys(("adapter", "lora_rank"), "part of each weight would lie in a low-rank correction"),
    **dict.fromkeys(
        ("sub_block_structure", "scale_block_structure", "super_bits", "super_group_size"),
        "cuquant reads no blocks within blocks",
    ),
    **dict.fromkeys(
        ("linear_fp8_config", "moe_quant_format"), "some layers would be in a second tool's format"
    ),
    **dict.fromkeys(
        ("is_marlin_format", "checkpoint_uses_packed_qkv"), "the codes would be in a kernel's own order"
    ),
    "weight_scale_encoding": "cuquant reads no compressed scales",
    "has_zero_point": "cuquant reads no zero points in this format",
    "moe_sparsity_config": "the model would lack experts that its config counts",
}
