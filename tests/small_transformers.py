"""Small models of transformers' architectures, with random weights, from their default configs."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = {
    "text encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": {
        **modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    },
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
MOST_WEIGHTS = 3_000_000
# By a setting's name. The first pattern that fits gives its size.
_SMALL = {
    r"(pad|unk)_token_id|pad_index": 1,
    r"\w+_token_(id|index)|(bos|eos|mask)_index": 2,
    r"\w*vocab_size(_per_layer_input)?|num_hash_buckets": 120,
    r"max_(position_embeddings|seq_len|(source|target)_positions)|n_(positions|ctx)": 64,
    r"(num|n)_\w*layers?|(en|de)coder_layers": 2,
    r"\w*(key_value|kv)_heads": 2,
    r"(num|n)_\w*heads?|\w+_attention_heads": 4,
    r"\w*head_(dim|size)|d_(kv|head)|rotary_dim|kv_channels": 8,
    r"\w*(intermediate|ffn|ff|inner|mlp)_?(hidden_)?(size|dim)?(_mlp)?|hidden_dim": 64,
    r"\w*(hidden|embedding|embed|output)_(size|dim)|d_model|n_embd|(emb_)?dim|\w+_proj_dim": 32,
    r"\w+_lora_rank": 16,
    r"num_experts_per_tok(en)?|moe_(topk|k)|top_k\w*": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"\w*num_(local_)?experts|n_routed_experts": 4,
    r"sliding_window|local_attention|attention_chunk_size": 8,
    r"image_size": 64,
    r"(width|depth)_(coefficient|multiplier)": 0.25,
}
_SMALL_LISTS = {
    r"depths": lambda old: [min(depth, 2) for depth in old],
    r"hidden_sizes|embed_dims?|neck_hidden_sizes": lambda old: [max(n // 8, 8) for n in old],
    r"conv_dim": lambda old: [16] * len(old),
    r"\w*layer_types|layers_block_type": lambda old: (list(dict.fromkeys(old)) * 2)[:2],
}


def small_config(kind, **changes):
    """`kind` is a config's class."""
    default, small = kind(), {}
    for name, old in default.to_dict().items():
        if isinstance(own := getattr(default, name, None), transformers.PreTrainedConfig):
            small[name] = small_config(type(own)).to_dict()
        elif isinstance(old, list | tuple):
            rule = next((f for key, f in _SMALL_LISTS.items() if re.fullmatch(key, name)), None)
            small |= {name: rule(old)} if rule else {}
        elif type(old) in (int, float) and name != "type_vocab_size":
            size = next((n for key, n in _SMALL.items() if re.fullmatch(key, name)), old)
            small |= {name: size} if size < old else {}
    return kind(**small | changes)


def small_model(name, **changes):
    """`name` is a model's class. Raises if it does not come out small."""
    kind = getattr(transformers, name)
    config = small_config(kind.config_class, **changes)
    with torch.device("meta"):
        if (weights := kind(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it has {weights:,} weights")
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():  # biases and gates start at 0, which would hide their faults
        weight.data += 0.02 * torch.randn_like(weight)
    return model


def saved(name, folder, dtype=torch.float32, **changes):
    small_model(name, **changes).to(dtype).save_pretrained(folder)
    return folder
