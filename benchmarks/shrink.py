"""Small versions of transformers' default configs, for architectures.py."""

import re

_LAYERS = re.compile(r"^(num_|n_)?(hidden_|encoder_|decoder_|text_|vision_)?(layers?|depth)$")
_EXPERTS = re.compile(r"^(num|n|moe_num)_(local_|routed_)?experts$")
_CHOSEN_EXPERTS = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$|^num_selected_experts$")
_FEED_FORWARD = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|^d_ff$|^d_inner$|^dff$|ff_dim")
_TABLES = re.compile(r"vocab_size")
_TOKEN = re.compile(r"_token_(id|index)$|_index$")
_WIDTH = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|out_hidden_size|projection_dim)$")
_FOLLOWS_WIDTH = re.compile(r"^(pooler_hidden_size|projection_size)$")
_HEADS = re.compile(r"^(num_|n_)?(attention_|key_value_|kv_|encoder_attention_|decoder_attention_)?heads?$")

VOCABULARY, FEED_FORWARD, WIDTH, HEADS = 512, 64, 256, 2


def shrink(fields, layers, narrow):
    """Fewer layers and experts and smaller tables; with `narrow`, a smaller width too."""
    depths = {value for key, value in fields.items() if _LAYERS.search(key) and _is_count(value)}
    width = next((value for key, value in fields.items() if _WIDTH.search(key) and _is_count(value)), None)
    heads = next((value for key, value in fields.items() if _HEADS.search(key) and _is_count(value)), None)
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            value = shrink(value, layers, narrow)
        elif isinstance(value, list) and len(value) in depths:
            value = _one_of_each_kind(value, layers)
        elif isinstance(value, list) and key == "depths":
            value = [min(depth, 2) for depth in value]
        elif _is_count(value):
            value = _smaller(key, value, layers)
            if narrow and width and heads and width > WIDTH:
                value = _narrower(key, value, width, heads)
        small[key] = value
    _join_towers(small)
    return small


def _join_towers(fields):
    """A tower's output is as wide as the part that it goes into. Default configs often forget that."""
    text, vision = fields.get("text_config") or {}, fields.get("vision_config") or {}
    encoder, projector = fields.get("encoder_config") or {}, fields.get("projector_config") or {}
    if "hidden_dim" in encoder and "encoder_hidden_size" in projector:
        projector["encoder_hidden_size"] = encoder["hidden_dim"]
    if "hidden_size" in text and "output_dim" in (fields.get("audio_config") or {}):
        fields["audio_config"]["output_dim"] = text["hidden_size"]
    if "hidden_size" in text and "out_hidden_size" in vision:
        vision["out_hidden_size"] = text["hidden_size"]
    elif "hidden_size" in text and "embed_dim" in vision and "hidden_size" in vision:
        vision["hidden_size"] = text["hidden_size"]


def _is_count(value):
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _one_of_each_kind(per_layer, layers):
    kept = per_layer[:layers]
    others = [kind for kind in per_layer if kind not in kept]
    return [*kept[:-1], others[0]] if others and isinstance(others[0], str) else kept


def _smaller(key, value, layers):
    limits = (
        (_LAYERS, layers),
        (_EXPERTS, 8),
        (_CHOSEN_EXPERTS, 2),
        (_FEED_FORWARD, FEED_FORWARD),
        (_TABLES, VOCABULARY),
    )
    for pattern, limit in limits:
        if pattern.search(key):
            return min(value, limit)
    if _TOKEN.search(key) and value >= VOCABULARY:
        return VOCABULARY // 2 + value % (VOCABULARY // 2)
    return {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}.get(key, value)


def _narrower(key, value, width, heads):
    """Each head keeps its size, on which rotary sections and the like depend."""
    if value == width and (_WIDTH.search(key) or _FOLLOWS_WIDTH.search(key)):
        return HEADS * 8 * max(1, width // heads // 8)  # aligned, as grouped products need
    return min(value, HEADS) if _HEADS.search(key) else value
