"""AdamW on float32 weights, for a model that may compute in a lower precision."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from strop.model.model import Model
from strop.model.shards import fill, from_each_rank, is_sharded, local
from strop.trainer.settings import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of step 1 to `steps`. Neither the first nor the last is 0, which would waste its rollouts."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.decay]
    return settings.lr * left + settings.min_lr * (1 - left)


class Optimizer:
    """Takes a float32 model, keeps its weights as `masters`, and leaves it computing in `dtype`.

    In bfloat16 a typical update is smaller than a weight's last bit, and would be rounded away. A sharded model's
    parameters are the masters themselves: FSDP makes the copies, as it gathers them.
    """

    def __init__(self, model: Model, dtype: torch.dtype, settings: OptimizerSettings) -> None:
        self.dtype = dtype
        self._max_norm = settings.max_grad_norm or math.inf
        self.masters: dict[str, Tensor] = dict(model.named_parameters())
        self._copies: dict[Tensor, Tensor] = {}
        if dtype != torch.float32 and not is_sharded(next(model.parameters())):
            self.masters = {name: parameter.detach() for name, parameter in self.masters.items()}
            model.cast(dtype)
            for name, parameter in model.named_parameters():
                self._copies[parameter] = self.masters[name]
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
        self._gradients = [torch.zeros_like(master) for master in self.masters.values()]
        for master, gradient in zip(self.masters.values(), self._gradients, strict=True):
            master.grad = gradient
        matrices = [master for master in self.masters.values() if master.ndim > 1]
        vectors = [master for master in self.masters.values() if master.ndim <= 1]
        self._adamw = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0.0}],
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            fused=True,
        )
        for master in self.masters.values():  # now and not in the first step, so that too little memory shows at once
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply the gradient, unless it is zero or not finite, and return its norm before clipping."""
        # A dot product keeps its precision over millions of entries, where `norm` on a CPU does not.
        gradients = [local(gradient) for gradient in self._gradients]
        squares = float(sum(gradient.flatten() @ gradient.flatten() for gradient in gradients))
        norm = math.sqrt(sum(part for (part,) in from_each_rank([squares], self._gradients[0])))
        if 0 < norm < math.inf:
            if norm > self._max_norm:
                for gradient in gradients:
                    gradient.mul_(self._max_norm / norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self._refresh()
        return norm

    def clear(self) -> None:
        self._adamw.zero_grad(set_to_none=False)

    def state(self) -> dict[str, Tensor]:
        """The weights and AdamW's moments, as `weight/<name>`, `exp_avg/<name>` and so on."""
        return {
            f"{key}/{name}": value.detach()
            for name, master in self.masters.items()
            for key, value in {"weight": master, **self._adamw.state[master]}.items()
        }

    @torch.no_grad()
    def restore(self, state: Mapping[str, Sequence[Tensor]]) -> None:
        """Take what `state` gave. Each tensor comes as the pieces that ranks held of it."""
        stored = {label.removeprefix("weight/") for label in state if label.startswith("weight/")}
        if differing := stored ^ self.masters.keys():
            raise ValueError(f"it is of another model, as only one of them has {min(differing)}")
        for label, pieces in state.items():
            key, name = label.split("/", 1)
            master = self.masters[name]
            fill(master if key == "weight" else self._adamw.state[master][key], pieces)
        self._refresh()

    def _refresh(self) -> None:
        for parameter, master in self._copies.items():
            parameter.copy_(master)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Sum micro-batches' gradients in float32."""
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad)
    parameter.grad = None
