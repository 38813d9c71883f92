"""A tiny model of each family, as arguments of `write_model`.

Every scalar is away from its default, and each window is shorter than the rows, so that none can be left out unseen.
"""

SLIDING, FULL = "sliding_attention", "full_attention"
PADDED = {"pad_token_id": 7, "rms_norm_eps": 1e-2}
LAYER_NORMS = {"pad_token_id": 7, "layer_norm_eps": 1e-2}
WINDOWS = {"sliding_window": 7, "layer_types": [SLIDING, FULL, SLIDING]}
GEMMA = PADDED | WINDOWS | {"query_pre_attn_scalar": 3}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 16}
BY_KIND = {"rope_parameters": {FULL: YARN, SLIDING: {"rope_type": "default", "rope_theta": 20.0}}}
BY_KIND |= {"max_position_embeddings": 64}
PHI = PADDED | {"family": "phi3", "hidden_size": 48, "head_dim": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.3, 1.9], "long_factor": [1.5, 3.0, 7.0]}
MINISTRAL3 = PADDED | {"family": "ministral3", "max_position_embeddings": 64}
MINISTRAL3 |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6, "llama_4_scaling_beta": 0.4}}

# An odd number of experts. `experts_per_unit` has them gathered in groups, as a very large model's are.
# If a change here makes one test miss by a little, look for a near tie between two experts, which rounding decides.
EXPERTS = PADDED | {"num_experts_per_tok": 2, "intermediate_size": 29}
QWEN_EXPERTS = PADDED | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 13}
HYBRID = PADDED | {"head_dim": 16, "layer_types": ["linear_attention", FULL, "linear_attention"]}
HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
HYBRID_EXPERTS = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 17}
GEMMA4 = PADDED | WINDOWS | {"family": "gemma4_text", "global_head_dim": 16, "layer_types": [SLIDING, FULL, FULL]}

MIXTURES_AND_HYBRIDS = {
    "mixtral": EXPERTS | {"family": "mixtral", "num_local_experts": 5, "sliding_window": 7},
    "qwen3_moe": QWEN_EXPERTS | {"family": "qwen3_moe", "mlp_only_layers": [1], "experts_per_unit": 3},
    "granitemoe": EXPERTS
    | {"family": "granitemoe", "num_local_experts": 5, "residual_multiplier": 0.4, "attention_multiplier": 0.7},
    "gpt_oss": EXPERTS | WINDOWS | {"family": "gpt_oss", "num_local_experts": 5},
    "qwen3_next": HYBRID_EXPERTS
    | {"family": "qwen3_next", "norm_topk_prob": False, "moe_intermediate_size": 11, "experts_per_unit": 4},
    "qwen3_5": HYBRID | {"family": "qwen3_5_text", "inside": "qwen3_5"},
    "qwen3_5_moe_text": HYBRID_EXPERTS | {"family": "qwen3_5_moe_text"},
    "gemma4": GEMMA4
    | {"inside": "gemma4", "num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, FULL, FULL]}
    | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0}
    | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 1500},
    "gemma4_text": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 11},
}

FAMILIES = {
    "gemma2": GEMMA | {"family": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5},
    "gemma3_text": GEMMA | BY_KIND | {"family": "gemma3_text", "attention_bias": True, "final_logit_softcapping": 4.0},
    "gemma3": GEMMA | BY_KIND | {"family": "gemma3_text", "inside": "gemma3"},
    "phi3": PHI | {"sliding_window": 7},
    "phi3-longrope": PHI
    | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24, "max_position_embeddings": 96},
    "olmo2": PADDED | {"family": "olmo2", "attention_bias": True},
    "olmo3": PADDED | WINDOWS | BY_KIND | {"family": "olmo3"},
    "granite": PADDED
    | {"family": "granite", "mlp_bias": True, "tie_word_embeddings": True}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.7, "residual_multiplier": 0.4, "logits_scaling": 1.7},
    "smollm3": PADDED
    | {"family": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    "ministral": PADDED | WINDOWS | {"family": "ministral"},
    "ministral3": MINISTRAL3,
    "mistral3": MINISTRAL3 | {"inside": "mistral3"},
    "glm4": PADDED | {"family": "glm4", "head_dim": 16, "rope_parameters": {"rope_theta": 50.0}},
    "qwen2-windows": PADDED | WINDOWS | {"family": "qwen2", "use_sliding_window": True},
    "seed_oss": PADDED
    | {"family": "seed_oss", "attention_dropout": 0.0, "residual_dropout": 0.0}
    | {"attention_bias": False, "attention_out_bias": True, "mlp_bias": True},
    "cohere2": LAYER_NORMS
    | WINDOWS
    | {"family": "cohere2", "logit_scale": 0.6, "rope_parameters": {"rope_theta": 50.0}},
    "phi": LAYER_NORMS | {"family": "phi", "partial_rotary_factor": 0.4, "rope_parameters": {"rope_theta": 50.0}},
}
FAMILIES |= MIXTURES_AND_HYBRIDS
