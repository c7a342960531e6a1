"""Run all of a `Decoder`'s layers in one call to `model/kernels/cpu/decoder.c`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from strop.inference.engine.cache import CacheAttention
from strop.model.activations import NOTHING_KEPT, ActivationCache
from strop.model.decoder import Decoder
from strop.model.kernels import matmul, ops
from strop.model.kernels.cpu import native
from strop.model.model import Model
from strop.model.vision import ImageInputs


def has_cpu_decoder(model: Model) -> bool:
    if not isinstance(model, Decoder) or model.mixture or model.architecture.hybrid or model.architecture.output_gate:
        return False
    layer: Any = model.blocks()[0]
    matrices = [linear.weight[rows] for linear, rows in layer.matrices]
    sizes = layer.self_attn.head_dim, model.frequencies.shape[-1]
    return all(map(native.accepts_weight, matrices)) and all(map(native.accepts, sizes))


def activation_cache(model: Any, max_bytes: int) -> ActivationCache | None:
    """None unless the CPU kernels run this model's matmuls, in the sampler and in the trainer."""
    if not (max_bytes and has_cpu_decoder(model) and matmul.has_kernel(model.blocks()[0].self_attn.output.weight)):
        return None
    return ActivationCache(model, max_bytes)


class CpuDecoder:
    """It keeps a copy of the weights, packed for small batches, so it must be rebuilt when they change."""

    def __init__(self, model: Any, activations: ActivationCache | None = None) -> None:
        self._model, self._activations, layers = model, activations, model.blocks()
        self._dtype, self._attention = model.head.dtype, layers[0].self_attn
        self._bf16 = int(self._dtype is torch.bfloat16)
        self._keep_alive: list[Tensor] = []  # the tensors that the C structs point to
        matrices = [self._linear(linear, rows) for layer in layers for linear, rows in layer.matrices]
        self._matrices = torch.tensor([*matrices, self._matrix(_padded(model.head))])
        self._layers = torch.tensor([self._layer(layer) for layer in layers])
        self._no_keys = torch.empty(0, model.config.num_key_value_heads, self._attention.head_dim)

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: CacheAttention, images: ImageInputs | None = None
    ) -> Tensor:
        if images and images.bidirectional:  # the kernel's attention is causal
            if self._activations:
                self._activations.invalidate(attend.slots.numpy())
            return self._model(tokens, positions, attend, images)
        model, architecture, count = self._model, self._model.architecture, len(self._layers)
        x, (cos, sin) = model.embed(tokens, images), model.rotation(positions, images)
        added = x.new_zeros(max(len(images.features) - 1, 0) if images else 0, *x.shape)
        if images and len(added):
            added[:, images.rows] = images.features[1:]
        cache = [each for layer in range(count) for each in attend.cache.layer(layer, self._no_keys, self._no_keys)]
        tables = self._layers, self._matrices, torch.tensor(native.struct(*cache)), *attend.index, attend.slots
        kept = self._activations.reserve(attend.slots.numpy()) if self._activations else NOTHING_KEPT
        sizes = len(x), count, self._attention.head_dim, cos.shape[-1], cache[0].shape[1]
        modes = self._bf16, ops.ACTIVATIONS.index(architecture.activation)
        scalars = map(float, (architecture.norm_eps, self._attention.spec.scale, architecture.residual_scale))
        native.call("decoder_layers", x, cos, sin, *tables, kept, added, len(added), *sizes, *modes, *scalars)
        return model.final_norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        x, size = matmul.operand(hidden, self._dtype), len(self._model.head)
        out = hidden.new_empty(len(x), size + -size % native.constant("lanes"))
        native.call("packed_linear", x, self._matrices[-1], self._matrices[0], out, len(x), 0, self._bf16)
        return self._model.adapted_logits(hidden, out[:, :size])

    def _layer(self, layer: Any) -> list[int]:
        attention = layer.self_attn
        qk_norms = attention.qk_norms
        gains = [norm and self._keep(norm.gain) for norm in (*layer.norms, *qk_norms)]
        sizes = [norm and len(norm.weight) for norm in qk_norms]
        return native.struct(*gains, *sizes, attention.spec.window, -1 if attention.rope is None else attention.rope)

    def _linear(self, linear: Any, rows: slice) -> list[int]:
        adapter = None
        if lora := getattr(linear, "unmerged_lora", None):
            down, up, scale = lora
            pair = _padded(down), _padded(up[rows].T * scale).T
            adapter = self._keep(torch.tensor([self._matrix(each) for each in pair]))
        bias = None if linear.bias is None else self._keep(linear.bias[rows].float())
        return self._matrix(linear.weight[rows], bias, adapter)

    def _matrix(self, weight: Tensor, bias: Tensor | None = None, adapter: Tensor | None = None) -> list[int]:
        outputs, units = len(weight), weight.shape[1] >> self._bf16
        panels = self._keep(torch.empty(outputs + -outputs % native.constant("panel"), units))
        native.call("pack", weight, panels, outputs, units)
        return native.struct(panels, bias, adapter, outputs, units)

    def _keep(self, tensor: Tensor) -> Tensor:
        self._keep_alive.append(tensor)
        return tensor


def _padded(weight: Tensor) -> Tensor:
    """Pad with rows of zeros to a multiple of the SIMD vector length."""
    more = -len(weight) % native.constant("lanes")
    return functional.pad(weight, (0, 0, 0, more)) if more else weight
