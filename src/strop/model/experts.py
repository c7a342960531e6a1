"""A mixture of experts: a router, and the experts' MLPs with their weights stacked."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from strop.model.architectures import Architecture
from strop.model.attention import Attend
from strop.model.kernels import matmul, ops
from strop.model.kernels.grouped import GroupedLinear, Groups
from strop.model.layers import MLP, Linear
from strop.model.recompute import recomputed


class Router(nn.Module):
    """It stays in float32, because bfloat16 would round close scores into ties. LoRA does not adapt it."""

    def __init__(self, inputs: int, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return matmul.linear(x, self.weight)


class StackedLinear(nn.Module):
    """A linear layer for each expert."""

    widened = False
    """True if the weight is frozen and kept in bfloat16, as it was stored, while the layer computes in float32."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float32 if self.widened else self.weight.dtype

    def forward(self, x: Tensor, linear: GroupedLinear) -> Tensor:
        return linear(x, self.weight, self.compute_dtype)


class Experts(nn.Module):
    def __init__(self, experts: int, hidden: int, size: int, activation: str) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            StackedLinear(experts, hidden, 2 * size),
            StackedLinear(experts, size, hidden),
        )
        self.count, self.activation = experts, activation

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts. `chosen` and `weights` are [tokens, experts per token]."""
        groups = Groups(chosen, self.count)
        # The weights apply before the last matmul, so that the backward pass does not need its larger output.
        inputs = self.gate_up_proj(x, GroupedLinear(groups, by_token=True)), weights.flatten()[groups.order, None]
        inner = recomputed(self._inner, *inputs)
        return groups.collect(self.down_proj(inner, GroupedLinear(groups, by_token=False)).float())

    def _inner(self, gate_up: Tensor, weights: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return ops.glu(gate, up, self.activation) * weights


class MixtureOfExperts(nn.Module):
    def __init__(self, config: PreTrainedConfig, architecture: Architecture, layer: int) -> None:
        super().__init__()
        assert architecture.mixture is not None
        self.layer, self.mixture, hidden = layer, architecture.mixture, config.hidden_size
        self.add_module(self.mixture.router_name, Router(hidden, self.mixture.experts))
        self.experts = Experts(self.mixture.experts, hidden, self.mixture.expert_size, architecture.activation)
        if self.mixture.shared_expert:
            self.shared_expert, self.shared_expert_gate = MLP(config, architecture), Linear(hidden, 1, False)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        router: Any = getattr(self, self.mixture.router_name)
        scores = router(x)
        chosen = attend.route(self.layer, scores.detach().topk(self.mixture.experts_per_token).indices)
        weights = (
            scores.gather(1, chosen).softmax(1) if self.mixture.normalises else scores.softmax(1).gather(1, chosen)
        )
        out = self.experts(x, chosen, weights)
        if self.mixture.shared_expert:
            out = out + self.shared_expert(x) * self.shared_expert_gate(x).float().sigmoid()
        return out
