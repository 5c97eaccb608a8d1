"""Tiny random models of many of transformers' families, as their makers' own library saves them."""

import tiny
import torch
import transformers as T

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 384, "max_position_embeddings": 256, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 4}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}

# What each family needs besides TEXT. Windows, caps and scales are small enough to matter on short rows.
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "ministral": GROUPED | WINDOWS,
    "qwen2": GROUPED | WINDOWS | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | WINDOWS | {"final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | WINDOWS | {"final_logit_softcapping": 2.0},
    "phi": {},
    "phi3": {"sliding_window": 5},
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "granite": GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "cohere": GROUPED | {"logit_scale": 0.3},
    "olmo2": GROUPED,
    "olmo3": GROUPED | WINDOWS,
    "starcoder2": GROUPED | {"sliding_window": 5},
    "glm4": GROUPED,
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
    "mixtral": GROUPED | {"num_local_experts": 4, "sliding_window": 5},
    "qwen2_moe": GROUPED | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 4},
    "gpt_oss": GROUPED | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"state_size": 4, "intermediate_size": 32},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    "falcon_mamba": {"state_size": 4, "intermediate_size": 32},
    "falcon_h1": GROUPED
    | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 16, "lm_head_multiplier": 0.3},
    "jamba": {"num_key_value_heads": 1, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"mamba_d_state": 4, "use_mamba_kernels": False},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "rwkv": {"attention_hidden_size": 16, "rescale_every": 0},
}
WITH_TOWERS = {
    "gemma3": {
        "text_config": TEXT | GROUPED | WINDOWS,
        "vision_config": SIZES | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
        "image_token_index": 5,
    },
    "gemma4": {
        "text_config": TEXT
        | GROUPED
        | WINDOWS
        | {"global_head_dim": 8, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 384}
        | {"final_logit_softcapping": 2.0},
        "vision_config": SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "image_token_id": 5,
    },
    "qwen3_5": {
        "text_config": TEXT | GROUPED | LINEAR_ATTENTION,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
        | {"out_hidden_size": 16, "num_position_embeddings": 16, "patch_size": 4},
        "image_token_id": 5,
    },
}
ENCODERS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "mpnet"), {}),
    "electra": {"embedding_size": 16},
    "albert": {"embedding_size": 8},
    "distilbert": {"hidden_dim": 24},
    "deberta-v2": {"pooler_hidden_size": 16},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
}


def build(kind, **more):
    torch.manual_seed(0)
    if kind in WITH_TOWERS:
        return T.AutoModelForImageTextToText.from_config(T.AutoConfig.for_model(kind, **WITH_TOWERS[kind] | more))
    if kind in ENCODERS:
        config = T.AutoConfig.for_model(kind, num_labels=1, **TEXT | ENCODERS[kind] | more)
        return T.AutoModelForSequenceClassification.from_config(config)
    settings = TEXT | DECODERS[kind] | more
    if "mamba" in kind:  # their published configs say nothing of attention or positions
        del settings["num_attention_heads"], settings["max_position_embeddings"]
    return T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(kind, **settings))


def save(kind, folder, **more):
    model = build(kind, **more)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # some start at zero, and would hide what lies behind them
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    tiny.tokenizer("roberta" if kind in ENCODERS else "llama").save_pretrained(folder)
    return folder
