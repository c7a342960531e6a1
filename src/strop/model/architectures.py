"""The model families that strop's own decoder runs. Each is described by how it differs from Llama."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedConfig

from strop.model.kernels.ops import ACTIVATIONS


class Norms(NamedTuple):
    """The names of a layer's norms. One that comes after attention or the MLP applies before the residual is added."""

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    after_mlp: str | None


PRE_NORMS = Norms("input_layernorm", None, "post_attention_layernorm", None)


# How published checkpoints name the parameters of a mixture of experts. "{}" is an expert's number.
QWEN_EXPERTS = {
    "mlp.experts.gate_up_proj": ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    "mlp.experts.down_proj": ("mlp.experts.{}.down_proj.weight",),
}
MIXTRAL_EXPERTS = {
    "mlp.gate.weight": ("block_sparse_moe.gate.weight",),
    "mlp.experts.gate_up_proj": ("block_sparse_moe.experts.{}.w1.weight", "block_sparse_moe.experts.{}.w3.weight"),
    "mlp.experts.down_proj": ("block_sparse_moe.experts.{}.w2.weight",),
}
GRANITE_EXPERTS = {
    "block_sparse_moe.router.weight": ("block_sparse_moe.router.layer.weight",),
    "block_sparse_moe.experts.gate_up_proj": ("block_sparse_moe.input_linear.weight",),
    "block_sparse_moe.experts.down_proj": ("block_sparse_moe.output_linear.weight",),
}


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts in place of the MLP."""

    experts: int
    experts_per_token: int
    expert_size: int
    stored_names: Mapping[str, tuple[str, ...]]
    normalises: bool = True  # whether the probabilities of a token's experts are scaled to add up to 1
    router_name: str = "gate"
    shared_expert: bool = False  # whether every token also goes through an MLP, which has a sigmoid gate
    dense_layers: Collection[int] = ()  # these keep the MLP


@dataclass(frozen=True)
class Architecture:
    """Names are those of `transformers`, because checkpoints and LoRA adapters use them."""

    activation: str
    mlp_size: int
    norm_eps: float
    norms: Norms = PRE_NORMS
    final_norm_name: str = "norm"
    norm_offset: float = 0.0  # every norm multiplies by this plus its weight

    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # a single name means one fused matrix
    output_name: str = "o_proj"
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each_head", "all_heads"] | None = None
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    output_gate: bool = False  # each head's query is followed by a sigmoid gate for its output
    attention_scale: float | None = None  # by default, 1 / sqrt(head_dim)
    sliding_windows: bool = False  # whether the configuration's `sliding_window` applies
    partial_rope: bool = False  # whether the configuration's `partial_rotary_factor` applies
    layers_without_rope: Collection[int] = ()
    mrope_sections: Sequence[int] = ()  # M-RoPE: how many frequencies follow an image's time, rows and columns
    hybrid: bool = False  # whether the configuration's `layer_types` may put a recurrent layer in place of attention

    mlp_name: str = "mlp"
    gate_up_names: tuple[str, ...] = ("gate_proj", "up_proj")  # a single name means one fused matrix
    down_name: str = "down_proj"
    mlp_bias: bool = False
    mixture: Mixture | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add to the residual stream
    logit_scale: float = 1.0


def _from_usual_keys(config: Any, **differences: Any) -> Architecture:
    return Architecture(config.hidden_act, config.intermediate_size, config.rms_norm_eps, **differences)


def _attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def llama(config: Any) -> Architecture:
    return _from_usual_keys(config, **_attention_biases(config), mlp_bias=config.mlp_bias)


def mistral(config: Any) -> Architecture:
    return _from_usual_keys(config, sliding_windows=True)


def mixtral(config: Any) -> Architecture:
    mixture = Mixture(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, MIXTRAL_EXPERTS)
    return replace(mistral(config), mixture=mixture)


def qwen2(config: Any) -> Architecture:
    return _from_usual_keys(config, sliding_windows=True, qkv_bias=True)


def qwen3(config: Any) -> Architecture:
    return _from_usual_keys(config, **_attention_biases(config), sliding_windows=True, qk_norm="each_head")


def qwen3_vl(config: Any) -> Architecture:
    sections = config.rope_parameters.get("mrope_section", (24, 20, 20))
    return _from_usual_keys(config, **_attention_biases(config), qk_norm="each_head", mrope_sections=sections)


def _qwen_mixture(config: Any, **differences: Any) -> Mixture:
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Mixture(*sizes, QWEN_EXPERTS, **differences)


def qwen3_moe(config: Any) -> Architecture:
    dense = {layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step}
    mixture = _qwen_mixture(config, normalises=config.norm_topk_prob, dense_layers={*dense, *config.mlp_only_layers})
    return replace(qwen3(config), mixture=mixture if config.num_experts else None)


def smollm3(config: Any) -> Architecture:
    without = [layer for layer, has_rope in enumerate(config.no_rope_layers) if not has_rope]
    return replace(llama(config), sliding_windows=True, layers_without_rope=without)


def olmo2(config: Any) -> Architecture:
    norms = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
    return _from_usual_keys(config, **_attention_biases(config), norms=norms, qk_norm="all_heads")


def phi3(config: Any) -> Architecture:
    return _from_usual_keys(
        config, qkv_names=("qkv_proj",), gate_up_names=("gate_up_proj",), sliding_windows=True, partial_rope=True
    )


def gemma3(config: Any) -> Architecture | None:
    if config.attn_logit_softcapping or config.final_logit_softcapping or config.use_bidirectional_attention:
        return None
    return Architecture(
        config.hidden_activation,
        config.intermediate_size,
        config.rms_norm_eps,
        Norms("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        **_attention_biases(config),
        qk_norm="each_head",
        attention_scale=config.query_pre_attn_scalar**-0.5,
        sliding_windows=True,
        embedding_scale=config.hidden_size**0.5,
    )


def _granite_scales(config: Any) -> dict[str, Any]:
    return {
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


def granite(config: Any) -> Architecture:
    return replace(llama(config), **_granite_scales(config))


def granite_moe(config: Any) -> Architecture:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    mixture = Mixture(*sizes, GRANITE_EXPERTS, router_name="router")
    return _from_usual_keys(
        config, **_attention_biases(config), mlp_name="block_sparse_moe", mixture=mixture, **_granite_scales(config)
    )


def granite4(config: Any) -> Architecture | None:
    """Granite 4's dense models have the same `model_type` as those with Mamba layers or experts."""
    if config.num_local_experts or not set(config.layer_types) <= {"attention", "full_attention"}:
        return None
    return Architecture(
        config.hidden_act,
        config.shared_intermediate_size,
        config.rms_norm_eps,
        **_attention_biases(config),
        layers_without_rope=() if config.position_embedding_type == "rope" else range(config.num_hidden_layers),
        mlp_name="shared_mlp",
        gate_up_names=("input_linear",),
        down_name="output_linear",
        **_granite_scales(config),
    )


def qwen3_5(config: Any) -> Architecture | None:
    if config.hidden_act != "silu":  # the convolution has the same activation
        return None
    mixture = _qwen_mixture(config, shared_expert=True) if config.model_type == "qwen3_5_moe_text" else None
    return Architecture(
        "silu",
        config.shared_expert_intermediate_size if mixture else config.intermediate_size,
        config.rms_norm_eps,
        norm_offset=1.0,
        **_attention_biases(config),
        qk_norm="each_head",
        output_gate=True,
        partial_rope=True,
        mrope_sections=config.rope_parameters.get("mrope_section", (11, 11, 10)),
        hybrid=True,
        mixture=mixture,
    )


def lfm2(config: Any) -> Architecture:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if (factor := config.block_ffn_dim_multiplier) is not None:
            size = math.ceil(int(factor * size) / config.block_multiple_of) * config.block_multiple_of
    return Architecture(
        "silu",
        size,
        config.norm_eps,
        Norms("operator_norm", None, "ffn_norm", None),
        final_norm_name="embedding_norm",
        output_name="out_proj",
        qk_norm="each_head",
        qk_norm_names=("q_layernorm", "k_layernorm"),
        hybrid=True,
        mlp_name="feed_forward",
        gate_up_names=("w1", "w3"),
        down_name="w2",
    )


FAMILIES: dict[str, Callable[[Any], Architecture | None]] = {
    "gemma3_text": gemma3,
    "granite": granite,
    "granitemoe": granite_moe,
    "granitemoehybrid": granite4,
    "lfm2": lfm2,
    "llama": llama,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmo2": olmo2,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl_text": qwen3_vl,
    "smollm3": smollm3,
}


@dataclass(frozen=True)
class VisionFamily:
    """A vision model whose text model the decoder runs.

    `text_model` is that module's name in `transformers`, under AutoModelForCausalLM if that can load the family.
    """

    text_model: str
    bidirectional: bool = False  # whether the tokens of one image all attend to each other


VISION_FAMILIES = {
    "gemma3": VisionFamily("model.language_model", bidirectional=True),
    "idefics3": VisionFamily("model.text_model"),
    "qwen3_5": VisionFamily("model"),
    "qwen3_5_moe": VisionFamily("model"),
    "qwen3_vl": VisionFamily("model.language_model"),
    "smolvlm": VisionFamily("model.text_model"),
}


def decoder_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the part of the configuration that the decoder would run."""
    if (family := VISION_FAMILIES.get(config.model_type)) is None:
        return copy.deepcopy(config)
    text_config = copy.deepcopy(config.get_text_config())
    if family.text_model != "model":  # the LM head is the outer model's
        text_config.tie_word_embeddings = config.tie_word_embeddings
    return text_config


def describe(config: PreTrainedConfig) -> Architecture | None:
    """None if the decoder cannot run this model."""
    family = FAMILIES.get(config.model_type)
    architecture = family(config) if family else None
    if architecture is None or architecture.activation not in ACTIVATIONS:
        return None
    is_partial = any(rope.get("partial_rotary_factor", 1.0) != 1.0 for rope in rope_parameters(config).values())
    return None if is_partial and not architecture.partial_rope else architecture


def head_dim_of(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_parameters(config: PreTrainedConfig) -> dict[str | None, dict[str, Any]]:
    """The rotary embedding of each layer type, or under the key None if all layers have the same."""
    given: Any = config.rope_parameters
    return {None: given} if "rope_type" in given else {kind: given[kind] for kind in sorted(set(config.layer_types))}


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
