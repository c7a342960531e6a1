"""strop's own decoder, for the families in `architectures.py`. Parameters are named as in `transformers`."""

import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from strop.model.architectures import Architecture, head_dim_of, rope_parameters
from strop.model.attention import Attend
from strop.model.experts import MixtureOfExperts, Router
from strop.model.files import short_name
from strop.model.kernels import matmul
from strop.model.layers import ALL_ROWS, MLP, Attention, GatedConvolution, GatedDeltaNet, Linear, RMSNorm
from strop.model.model import HeadAdapter, Model, hf_name, project_logits
from strop.model.vision import ImageInputs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# The token mixers that may take the place of attention, by the configuration's layer type, each with its name.
RECURRENT = {"linear_attention": ("linear_attn", GatedDeltaNet), "conv": ("conv", GatedConvolution)}


class Layer(nn.Module):
    def __init__(self, config: PreTrainedConfig, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.architecture = architecture
        before_attention, *other_norms = architecture.norms
        self._add_norms([before_attention], config)
        kind = config.layer_types[layer] if architecture.hybrid else ""
        self._mixer_name, mixer = RECURRENT.get(kind, ("self_attn", Attention))
        self.add_module(self._mixer_name, mixer(config, architecture, layer))
        self._add_norms(other_norms, config)
        self._routes = architecture.mixture is not None and layer not in architecture.mixture.dense_layers
        mlp = MixtureOfExperts(config, architecture, layer) if self._routes else MLP(config, architecture)
        self.add_module(architecture.mlp_name, mlp)

    def _add_norms(self, names: Iterable[str | None], config: PreTrainedConfig) -> None:
        for name in filter(None, names):
            self.add_module(name, _norm(config, self.architecture))

    @property
    def norms(self) -> list[Any]:
        """In the order of `Norms`, with None for each that the family lacks."""
        return [name and getattr(self, name) for name in self.architecture.norms]

    @property
    def token_mixer(self) -> nn.Module:
        return getattr(self, self._mixer_name)

    @property
    def channel_mixer(self) -> nn.Module:
        return getattr(self, self.architecture.mlp_name)

    @property
    def matrices(self) -> list[tuple[Any, slice]]:
        """A dense layer's seven matrices in the order that they run, each as a linear layer and its rows."""
        attention: Any = self.token_mixer
        mlp: Any = self.channel_mixer
        return [*attention.unfused, (attention.output, ALL_ROWS), *mlp.unfused, (mlp.down, ALL_ROWS)]

    def forward(
        self, x: Tensor, update: Tensor | None, cos: Tensor, sin: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream with an update still to add, which the next norm's kernel can do."""
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        x, normed = self._add_and_norm(x, update, before_attention, float32=False)
        update = (after_attention or _identity)(self.token_mixer(normed, cos, sin, attend))
        x, normed = self._add_and_norm(x, update, before_mlp, float32=self._routes)  # a router computes in float32
        update = self.channel_mixer(normed, attend) if self._routes else self.channel_mixer(normed)
        return x, (after_mlp or _identity)(update)

    def _add_and_norm(
        self, x: Tensor, update: Tensor | None, norm: RMSNorm | None, float32: bool
    ) -> tuple[Tensor, Tensor]:
        scale = self.architecture.residual_scale
        if norm is not None:
            return norm.after_adding(x, update, scale, float32)
        x = x if update is None else x.add(update, alpha=scale)
        return x, x


class Backbone(nn.Module):
    def __init__(self, config: PreTrainedConfig, architecture: Architecture) -> None:
        super().__init__()
        # Given a weight, the embedding skips its random initialisation, which is slow even on the meta device.
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), False)
        self.layers = nn.ModuleList(Layer(config, architecture, layer) for layer in range(config.num_hidden_layers))
        self.add_module(architecture.final_norm_name, _norm(config, architecture))


class Decoder(Model):
    """Built on the meta device. `load_state_dict(..., assign=True)` supplies the weights."""

    frequencies: Tensor  # [kinds of rotary embedding, 1, pairs of rotated channels]
    rope_scales: Tensor  # [kinds of rotary embedding, 1, 1]

    def __init__(self, config: PreTrainedConfig, architecture: Architecture) -> None:
        super().__init__(config)
        self.architecture = architecture
        with torch.device("meta"):
            self.model = Backbone(config, architecture)
            self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, False)
        self.mixture = architecture.mixture
        routers = (name for name, module in self.named_modules() if isinstance(module, Router))
        self.float32_names = frozenset(f"{name}.weight" for name in routers)
        frequencies, scales = zip(*(_rope(config, *each) for each in rope_parameters(config).items()), strict=True)
        self.register_buffer("frequencies", torch.stack(frequencies)[:, None], persistent=False)
        self.register_buffer("rope_scales", torch.tensor(scales, dtype=torch.float32)[:, None, None], persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, images: ImageInputs | None = None) -> Tensor:
        x, (cos, sin) = self.embed(tokens, images), self.rotation(positions, images)
        update = None
        for level, layer in enumerate(self.model.layers, start=1):
            x, update = layer(x, update, cos, sin, attend)
            if images and level < len(images.features):
                x = x.index_add(0, images.rows, images.features[level])
            if torch.is_grad_enabled():  # activation checkpointing would keep both tensors for each layer
                x, update = x.add(update, alpha=self.architecture.residual_scale), None
        return self.final_norm(x, update)

    def embed(self, tokens: Tensor, images: ImageInputs | None = None) -> Tensor:
        """The start of the residual stream, which is always float32."""
        x = _scaled(matmul.embed(tokens, self.model.embed_tokens.weight), self.architecture.embedding_scale)
        return x.index_copy(0, images.rows, images.features[0]) if images and len(images.rows) else x

    def rotation(self, positions: Tensor, images: ImageInputs | None = None) -> tuple[Tensor, Tensor]:
        by_frequency = positions[:, None]
        if images and images.positions is not None:  # the first channels take the three axes in turn
            channels = np.arange(self.frequencies.shape[-1])
            axes = channels % 3 * (channels // 3 < np.array(self.architecture.mrope_sections)[channels % 3])
            by_frequency = torch.as_tensor(images.positions[axes].T.copy(), device=positions.device)
        angles = by_frequency * self.frequencies
        return angles.cos() * self.rope_scales, angles.sin() * self.rope_scales

    def final_norm(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """The logits' scale is applied here, because a hidden state is much smaller than its logits."""
        norm = getattr(self.model, self.architecture.final_norm_name)
        _, normed = norm.after_adding(x, update, self.architecture.residual_scale, float32=True)
        return _scaled(normed, self.architecture.logit_scale)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).weight

    def logits(self, hidden: Tensor) -> Tensor:
        return self.adapted_logits(hidden, project_logits(hidden, self.head))

    def add_head_adapter(self) -> None:
        self.head_adapter = HeadAdapter(self.head.shape)

    @property
    def runs_on(self) -> str:
        return "strop's own decoder"

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def float32_modules(self) -> Sequence[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Router)]

    def stored_parts(self, name: str, stored: Container[str]) -> list[str]:
        own = short_name(hf_name(name))
        layer = re.fullmatch(r"(layers\.\d+\.)(.*)", own)
        if own in stored or not (layer and self.mixture and (parts := self.mixture.stored_names.get(layer[2]))):
            return [own]
        experts = range(self.mixture.experts if "{}" in parts[0] else 1)
        return [layer[1] + part.format(expert) for expert in experts for part in parts]

    def checkpoint_layout(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[Sequence[str], Tensor]]:
        original = set(map(short_name, self.origin.tensors))
        for name, tensor in tensors:
            if name in (EMBEDDING, HEAD):
                yield [name, HEAD] if self.lm_head is None else [name], tensor
                continue
            parts = self.stored_parts(name, original)
            pieces = tensor.flatten(0, 1).chunk(len(parts)) if len(parts) > 1 else [tensor]
            yield from (([f"model.{part}"], piece) for part, piece in zip(parts, pieces, strict=True))


def _rope(config: PreTrainedConfig, layer_type: str | None, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """A rotary embedding's frequencies, and the factor on its cosines and sines."""
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    size = int(head_dim_of(config) * rope.get("partial_rotary_factor", 1.0))
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0


def _norm(config: PreTrainedConfig, architecture: Architecture) -> RMSNorm:
    return RMSNorm(config.hidden_size, architecture.norm_eps, architecture.norm_offset)


def _identity(x: Tensor) -> Tensor:
    return x


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
