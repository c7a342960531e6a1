"""The interface that the inference engine and the trainer use, whatever the architecture."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, PreTrainedConfig

from strop.core.errors import UsageError
from strop.core.images import ImageSpan
from strop.model.architectures import Mixture
from strop.model.attention import Attend
from strop.model.files import Origin, short_name
from strop.model.kernels.logits import project
from strop.model.settings import LoraSettings
from strop.model.shards import check_shape, joined
from strop.model.vision import ImageInputs, Segment, Vision

VALUE_HEAD = "value_head"  # the parameter's name
HEAD_ADAPTER = "head_adapter"  # the module's name


class HeadAdapter(nn.Module):
    """The layer that LoRA adapts in place of the LM head, whose weight may be the embedding's too."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = torch.empty(*shape, device="meta")

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        return logits


class Model(nn.Module, ABC):
    """A causal language model over a flat list of tokens, with no batch dimension."""

    shares_prefixes = True
    """False if `forward` ignores `attend`, as a recurrent model must. Sequences are then concatenated in full."""
    lora: LoraSettings | None = None
    value_head: Tensor | None
    head_adapter: HeadAdapter | None
    origin: Origin
    prefix = "model"
    """The `base_model_prefix` of `transformers`. The names in a checkpoint may lack it."""
    text_model = "model"
    """What `transformers` calls the module that is `model` here. In a vision model, that may be an inner one."""
    mixture: Mixture | None = None
    """Set for a mixture of experts whose routing can be recorded and replayed."""
    vision: Vision | None = None
    """Set for a model that takes images."""
    untied = False
    """True if the original config ties the LM head to the embedding, but their weights differ."""
    dropped: tuple[str, ...] = ()
    """The modules that are not loaded because text does not use them, such as a vision tower."""
    float32_names: frozenset[str] = frozenset()
    """The parameters that `transformers` keeps in float32 whatever the compute dtype, such as some MoE routers."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.generation = GenerationConfig.from_model_config(config)
        self.register_parameter(VALUE_HEAD, None)
        self.head_adapter = None

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, images: ImageInputs | None = None) -> Tensor:
        """[tokens] -> final hidden states [tokens, hidden_size]."""

    def image_inputs(self, segments: Sequence[Segment]) -> ImageInputs | None:
        """The `images` for a forward pass over these segments."""
        return self.vision.inputs(segments) if self.vision and any(each.images for each in segments) else None

    def check_images(self, token_ids: Any, images: Sequence[ImageSpan]) -> None:
        if self.vision:
            self.vision.check(token_ids, images)
        elif images:
            raise UsageError(f"A prompt has an image, and strop can give a {self.config.model_type} model only text.")

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] -> float32 [tokens, vocabulary]."""

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer blocks, which are the units of activation checkpointing and of sharding."""

    @abstractmethod
    def checkpoint_layout(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[Sequence[str], Tensor]]:
        """Convert from the names of `named_parameters` to those of a checkpoint. A tied tensor has several names."""

    @property
    @abstractmethod
    def runs_on(self) -> str:
        """Which implementation runs the model, in words for the user."""

    @abstractmethod
    def add_head_adapter(self) -> None:
        """Set `head_adapter`, if LoRA can adapt this model's LM head."""

    def adapted_logits(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """The LM head's output, with that of its adapter."""
        return logits if self.head_adapter is None else self.head_adapter(hidden, logits)

    def float32_modules(self) -> Sequence[nn.Module]:
        """The modules inside blocks that hold only `float32_names`. FSDP wraps them separately, in float32."""
        return []

    def calls(self, module: str) -> bool:
        """False if a forward pass does not call this module, though it may still read the module's weights."""
        return True

    def stored_parts(self, name: str, stored: Container[str]) -> list[str]:
        """Which of the `stored` tensors hold a parameter's values, in order. All are named by `short_name`."""
        return [short_name(hf_name(name), self.prefix)]

    def full_hf_name(self, name: str) -> str:
        """`hf_name`, within the whole model that `transformers` loads."""
        return re.sub(r"^model(?=\.)", self.text_model, hf_name(name))

    def add_value_head(self) -> None:
        """The value head starts at 0. It is saved in checkpoints, but is not exported."""
        self.value_head = nn.Parameter(torch.zeros(self.value_inputs, device=self.device))

    @property
    def value_inputs(self) -> int:
        return self.config.get_text_config().hidden_size

    def values(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] -> float32 [tokens]."""
        assert self.value_head is not None
        return functional.rms_norm(hidden.float(), hidden.shape[-1:]) @ self.value_head.float()

    def cast(self, dtype: torch.dtype) -> None:
        """Cast the parameters to the compute dtype. Buffers, such as rotary frequencies, keep their precision."""
        for name, parameter in self.named_parameters():
            parameter.data = parameter.data.to(self.dtype_of(name, dtype))

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The dtype of a parameter when the compute dtype is `dtype`."""
        return torch.float32 if name in self.float32_names else dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for name, p in self.named_parameters() if name not in self.float32_names), torch.float32)

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return eos_token_ids_of(self.generation)

    @property
    def context_tokens(self) -> int:
        return context_tokens_of(self.config)


class StoredWeights(Mapping[str, Tensor]):
    """A model's parameters among the tensors of a Hugging Face checkpoint. One that is in parts is joined when read."""

    def __init__(self, model: Model, tensors: Mapping[str, Tensor]) -> None:
        names = {short_name(name, model.prefix): name for name in tensors}
        self._tensors, self._shapes = tensors, {name: each.shape for name, each in model.named_parameters()}
        parts = {name: model.stored_parts(name, names) for name in self._shapes}
        self.lacking = {name: min(lacking) for name, own in parts.items() if (lacking := set(own) - names.keys())}
        self._parts = {name: [names[part] for part in own] for name, own in parts.items() if name not in self.lacking}

    def pieces(self, name: str) -> list[Tensor]:
        """As `fill_shard` takes them, and not yet read."""
        if name in self.lacking:
            raise ValueError(f"its weights lack {self.lacking[name]}")
        pieces = [self._tensors[part] for part in self._parts[name]]
        try:
            check_shape(self._shapes[name], pieces)
        except ValueError:
            raise ValueError(f"{hf_name(name)} does not have the shape {list(self._shapes[name])}") from None
        return pieces

    def __getitem__(self, name: str) -> Tensor:
        return joined(self.pieces(name), self._shapes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def hf_name(name: str) -> str:
    """The name that `transformers` has for one of our parameters or modules."""
    if name.startswith(HEAD_ADAPTER):
        return name.replace(HEAD_ADAPTER, "lm_head")
    if name.startswith("wrapped."):
        return name.removeprefix("wrapped.")
    return re.sub(r"(\.experts\.\w+)\.weight$", r"\1", name)  # there, stacked weights belong to `experts` itself


def eos_token_ids_of(generation: GenerationConfig) -> frozenset[int]:
    ids = generation.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def context_tokens_of(config: PreTrainedConfig) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # longer sequences change the frequencies of cached tokens too
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None) or 8192  # some models have no limit of their own


def project_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply the LM head, with float32 precision whatever the weight's dtype."""
    logits = project(hidden, weight)
    return logits if bias is None else logits + bias
