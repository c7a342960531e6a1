"""A model's sizes, read without loading its weights, and the bytes that one of its tokens takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig

from strop.model import lora
from strop.model.architectures import decoder_config, describe
from strop.model.decoder import Decoder
from strop.model.files import read_tensors
from strop.model.hub import base_and_adapters, weight_files
from strop.model.layers import Attention, GatedDeltaNet
from strop.model.loading import read_config, reading
from strop.model.model import context_tokens_of
from strop.model.vision import in_tower


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    linear_parameters: int  # those of the blocks' linear layers and experts
    expert_parameters: int
    largest_matrix: int  # in a block
    adapter_widths: tuple[int, int]  # LoRA's parameters for each unit of rank: outside the experts, and in them
    vocabulary: int
    context: int
    layers: int
    attention_layers: int
    hidden_size: int
    query_size: int  # the heads times the head dimension
    kv_size: int  # the KV heads times the head dimension
    intermediate_size: int  # summed over the experts that one token uses
    state_size: int = 0  # of one sequence, over all recurrent layers
    qk_norm: bool = False
    is_decoder: bool = False
    tower_parameters: int = 0  # of a vision tower beside strop's decoder, which `parameters` leaves out

    @property
    def is_dense_decoder(self) -> bool:
        return self.is_decoder and not self.expert_parameters and self.attention_layers == self.layers

    def cache_bytes(self, itemsize: int) -> int:
        """The keys and values of one token. `itemsize` is that of the compute dtype."""
        return max(self.attention_layers, 1) * 2 * self.kv_size * itemsize

    def output_bytes(self, itemsize: int) -> int:
        """The outputs of all matmuls and attention for one token of a dense model. Logits are always float32."""
        layer = 2 * (self.query_size + self.kv_size + self.hidden_size + self.intermediate_size)
        return self.layers * layer * itemsize + 4 * self.vocabulary

    def activation_bytes(self, device: str, itemsize: int, adapter: bool) -> int:
        """What one layer saves of one token for the backward pass. The residual stream is always float32."""
        hidden, query, kv, inner = self.hidden_size, self.query_size, self.kv_size, self.intermediate_size
        attention = 2 * query + 2 * kv + self.qk_norm * (query + kv)
        if not self.is_decoder or device == "mps":  # with no fused kernel, every intermediate result is saved
            return 4 * 4 * hidden + itemsize * (2 * hidden + attention + query + 4 * inner)
        if device != "cpu":
            return 4 * 2 * hidden + itemsize * (2 * hidden + attention + 3 * inner)
        # On a CPU, only the operands of matmuls are in the compute dtype. Each adapter casts its own.
        if adapter and itemsize < 4:
            return 4 * (2 * hidden + attention + 2 * inner) + itemsize * (5 * hidden + query + inner)
        return 4 * (2 * hidden + attention) + itemsize * (2 * hidden + query + (3 if adapter else 2) * inner)


def read_shape(folder: Path) -> ModelShape:
    with reading(folder):
        return shape_of(read_config(folder), read_tensors(weight_files(base_and_adapters(folder)[0])))


def shape_of(config: PreTrainedConfig, stored: Mapping[str, Tensor]) -> ModelShape:
    """Exact for strop's decoder. Any other model is taken for a transformer with as many weights as are `stored`."""
    text = config.get_text_config()
    shape = _guessed(text, sum(tensor.numel() for tensor in stored.values()))
    if not (architecture := describe(own := decoder_config(config))):
        return shape
    model = Decoder(own, architecture)
    weights = [lora.weight_shape(layer) for layer in lora.adaptable(model).values()]
    experts = [size for size in weights if len(size) == 3]
    delta_nets = [module for module in model.modules() if isinstance(module, GatedDeltaNet)]
    return replace(
        shape,
        parameters=sum(each.numel() for each in model.parameters()),
        linear_parameters=sum(map(math.prod, weights)),
        expert_parameters=sum(map(math.prod, experts)),
        largest_matrix=max(map(math.prod, weights)),
        adapter_widths=(
            sum(sum(size) for size in weights if len(size) == 2),
            sum(count * (outputs + inputs) for count, outputs, inputs in experts),
        ),
        attention_layers=sum(isinstance(module, Attention) for module in model.modules()),
        intermediate_size=shape.intermediate_size if experts else architecture.mlp_size,
        state_size=sum(layer.key_dim * layer.sizes[2] for layer in delta_nets),
        qk_norm=bool(architecture.qk_norm),
        is_decoder=True,
        tower_parameters=sum(stored[name].numel() for name in filter(in_tower, stored)),
    )


def _guessed(config: PreTrainedConfig, parameters: int) -> ModelShape:
    def size(name: str, default: int) -> int:
        return value if isinstance(value := getattr(config, name, None), int) and value > 0 else default

    hidden, heads, layers = size("hidden_size", 1), size("num_attention_heads", 1), size("num_hidden_layers", 1)
    head_dim, vocabulary = size("head_dim", hidden // heads or 1), size("vocab_size", 1)
    query, kv = heads * head_dim, size("num_key_value_heads", heads) * head_dim
    inner = size("moe_intermediate_size", size("intermediate_size", 4 * hidden))
    return ModelShape(
        parameters=parameters,
        linear_parameters=max(parameters - vocabulary * hidden, 0),
        expert_parameters=0,
        largest_matrix=hidden * inner,
        adapter_widths=(layers * (7 * hidden + 2 * query + 2 * kv + 3 * inner), 0),
        vocabulary=vocabulary,
        context=context_tokens_of(config),
        layers=layers,
        attention_layers=layers,
        hidden_size=hidden,
        query_size=query,
        kv_size=kv,
        intermediate_size=size("num_experts_per_tok", 1) * inner,
    )
