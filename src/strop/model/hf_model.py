"""Run any other causal model through `transformers`, with strop's attention if the model accepts it."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from strop.model.architectures import sliding_window
from strop.model.attention import Attend, AttentionSpec, TreeAttention
from strop.model.files import short_name
from strop.model.lora import is_transposed
from strop.model.model import HeadAdapter, Model, project_logits
from strop.model.peft_format import PeftAdapter

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """`transformers` passes [1, heads, tokens, head_dim], and expects [1, tokens, heads, head_dim]."""
    spec = AttentionSpec(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window", sliding_window(module.config, module.layer_idx)),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend(module.layer_idx, query, key, value, spec).to(value.dtype)[None], None


AttentionInterface.register("strop", _attention)


class HFModel(Model):
    """Self-tests at load time decide what the model can do without a change to its logits."""

    has_hidden_states = True
    """False if `logits` cannot imitate the model's last step. `forward` then returns the logits themselves."""
    decodes_in_batches = False
    """For a model that cannot share prefixes: whether the rows of its own cache can be copied and dropped."""

    def __init__(self, wrapped: PreTrainedModel) -> None:
        super().__init__(wrapped.config)
        self.wrapped: Any = wrapped.eval()  # dropout would cause a sampler-trainer mismatch
        self.prefix = wrapped.base_model_prefix or self.prefix
        self.float32_names = frozenset(f"wrapped.{name}" for name in _kept_in_float32(wrapped))
        with torch.no_grad(), _in_float32(wrapped):
            self._called = _called_modules(wrapped)
            self._run_self_tests()
        self.dropped = tuple(f"wrapped.{name}" for name in _drop_other_modalities(wrapped, self._called))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend | None, images: object = None) -> Tensor:
        if self.shares_prefixes:
            body = self.wrapped.base_model
            return body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)[0][0]
        # Padding on the right needs no mask, because a causal model's earlier tokens never see it.
        sequences = (positions == 0).cumsum(0) - 1
        padded = tokens.new_zeros(int(sequences[-1]) + 1, int(positions.max()) + 1)
        padded[sequences, positions] = tokens
        with self._skipping_logits() as hidden:
            logits = self.wrapped(input_ids=padded, use_cache=False).logits
        return (hidden[0] if hidden else logits)[sequences, positions]

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.has_hidden_states:
            return hidden.to(torch.float32, copy=True)  # callers overwrite logits
        head, config = self.wrapped.get_output_embeddings(), self.config.get_text_config()
        logits = self.adapted_logits(hidden, project_logits(hidden, head.weight, head.bias))
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        if (scale := scale * (getattr(config, "lm_head_multiplier", None) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def add_head_adapter(self) -> None:
        # A model that cannot share prefixes computes its own logits when it samples.
        if self.shares_prefixes and self.has_hidden_states and hasattr(self.wrapped, "lm_head"):
            self.head_adapter = HeadAdapter(self.wrapped.get_output_embeddings().weight.shape)

    def extend(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """Continue sequences [batch, tokens] with the model's own cache. Returns the next logits and the new cache."""
        # The cache's name depends on the model, and on the release of `transformers`.
        parameters = inspect.signature(self.wrapped.forward).parameters
        argument = next((name for name in CACHE_NAMES if name in parameters), "")
        with self._skipping_logits() as hidden:
            output = self.wrapped(input_ids=tokens, use_cache=True, **({} if cache is None else {argument: cache}))
        cache = next((output[name] for name in CACHE_NAMES if argument and name in output), None)
        return self.logits((hidden[0] if hidden else output.logits)[:, -1]), cache

    @property
    def value_inputs(self) -> int:
        """Without shared prefixes the value head reads the logits, since a model may have no hidden states to give."""
        return super().value_inputs if self.shares_prefixes else self.vocabulary_size

    def values(self, hidden: Tensor) -> Tensor:
        return super().values(hidden if self.shares_prefixes else self.logits(hidden))

    @property
    def runs_on(self) -> str:
        how = "strop's attention" if self.shares_prefixes else "their own cache, and no shared prefixes"
        return f"the layers of transformers, with {how}"

    def blocks(self) -> Sequence[nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def checkpoint_layout(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[Sequence[str], Tensor]]:
        given = {self.get_parameter(name): tensor.cpu() for name, tensor in tensors}
        named = self.wrapped.named_parameters(remove_duplicate=False)
        # Loading renames some tensors and stacks experts, and this undoes that.
        stored = revert_weight_conversion(self.wrapped, {name: given[each] for name, each in named if each in given})
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in stored.items():
            aliases.setdefault(tensor, []).append(name)
        return [(names, tensor) for tensor, names in aliases.items()]

    def calls(self, module: str) -> bool:
        return module.removeprefix("wrapped.") in self._called

    def float32_modules(self) -> Sequence[nn.Module]:
        inside = {module for block in self.blocks() for module in block.modules()}
        return [
            module
            for name, module in self.wrapped.named_modules()
            if module in inside
            and name in self._called  # FSDP all-gathers a module's weights only when it is called
            and (own := {f"wrapped.{name}.{key}" for key, _ in module.named_parameters()})
            and own <= self.float32_names
        ]

    @contextmanager
    def _skipping_logits(self) -> Iterator[list[Tensor]]:
        """Put the LM head's input in the list, and let the head compute only one position."""
        hidden: list[Tensor] = []

        def take(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with (
            self.wrapped.get_output_embeddings().register_forward_pre_hook(take)
            if self.has_hidden_states
            else nullcontext()
        ):
            yield hidden

    def _run_self_tests(self) -> None:
        tokens, branch = torch.arange(3, 12) * 7 % self.vocabulary_size, [0, 1, 6, 7, 8]
        expected = self.wrapped(input_ids=tokens[None, branch], use_cache=False).logits[0]

        def passes(run: Callable[[], Tensor], positions: slice | int = slice(None)) -> bool:
            try:
                return bool((run() - expected[positions]).abs().max() <= 1e-4 * expected.abs().max())
            except Exception:  # an incompatible model can fail in any way
                return False

        def as_a_branch() -> Tensor:
            self.wrapped.set_attn_implementation("strop")
            positions = np.array([0, 1, 2, 3, 4, 5, 2, 3, 4])
            return self.logits(self(tokens, torch.as_tensor(positions), TreeAttention(positions, self.device)))[branch]

        def in_a_batch() -> Tensor:
            cache = self.extend(torch.stack([tokens[:4], tokens[branch[:4]]]))[1]
            cache.reorder_cache(torch.tensor([1, 0, 1]))
            return self.extend(tokens[branch[4]].repeat(3, 1), cache)[0][::2]

        kinds = getattr(self.config.get_text_config(), "layer_types", None) or []
        if set(kinds) <= {"full_attention", "sliding_attention"} and passes(as_a_branch):
            return
        self.shares_prefixes = False
        self.wrapped.set_attn_implementation("eager")
        self.has_hidden_states = passes(lambda: self.logits(self(tokens[branch], torch.arange(len(branch)), None)))
        self.decodes_in_batches = passes(in_a_batch, -1)
        logging.getLogger("strop").warning(
            "%s models cannot use strop's attention, so no prefix is shared%s, which is slower.",
            self.config.model_type,
            "" if self.decodes_in_batches else " and each reply is sampled alone",
        )


def load_hf_model(config: PreTrainedConfig, stored: Mapping[str, Tensor], adapters: Sequence[PeftAdapter]) -> HFModel:
    """Load a causal language model, or the text model of a vision model, with the adapters merged.

    Its weights have their stored dtype, and stay memory-mapped unless `transformers` rearranges them.
    """
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None and not config.is_encoder_decoder:
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None:
        raise ValueError(f'"{config.model_type}" is not a causal language model, or a vision model built around one')
    if model_class.config_class is config.sub_configs.get("text_config"):  # as AutoModelForCausalLM does
        config = config.get_text_config()
    tensors = dict(stored)
    dtype = max(tensors.values(), key=Tensor.numel).dtype
    options = {"dtype": dtype, "attn_implementation": "eager", "output_loading_info": True}
    wrapped, report = model_class.from_pretrained(None, config=config, state_dict=dict(tensors), **options)
    if any(tensor.dtype is not torch.float32 for tensor in wrapped.parameters()):
        _undo_rounding(wrapped, tensors)
    for adapter in adapters:
        _merge(wrapped, adapter)
    model = HFModel(wrapped)
    if missing := wrapped.state_dict().keys() & report["missing_keys"]:
        raise ValueError(f"its weights lack {min(missing)}")
    weights = wrapped.state_dict(keep_vars=True)
    ties = wrapped.get_expanded_tied_weights_keys(all_submodels=True)
    if any(weights.get(target) is not weights.get(source) for target, source in ties.items()):
        model.untied, wrapped.config.tie_word_embeddings = True, False
    return model


def _undo_rounding(wrapped: Any, stored: Mapping[str, Tensor]) -> None:
    """Loading in a 16-bit dtype rounds the buffers that the model computes, and tensors stored in another dtype."""
    originals = {short_name(name, wrapped.base_model_prefix): tensor for name, tensor in stored.items()}
    for name, tensor in (saved := wrapped.state_dict(keep_vars=True)).items():
        original = originals.get(short_name(name, wrapped.base_model_prefix), tensor)
        if original.dtype is not tensor.dtype and torch.equal(original.to(tensor.dtype), tensor):
            tensor.data = original.float()
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        exact = dict(type(wrapped)._from_config(copy.deepcopy(wrapped.config), dtype=torch.float32).named_buffers())
    for name, buffer in wrapped.named_buffers():
        if buffer.is_floating_point():
            buffer.data = (buffer if name in saved else exact.get(name, buffer)).float()


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


@contextmanager
def _in_float32(wrapped: nn.Module) -> Iterator[None]:
    """Let the model compute in float32, with a float32 copy of only one block at a time."""
    stored = {parameter: parameter.data for parameter in wrapped.parameters()}

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float()

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    blocks = [module for module in wrapped.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as stack:
        stack.callback(restore, stored)
        widen(stored.keys() - {parameter for block in blocks for parameter in block.parameters()})
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda block, _: widen(block.parameters())))
            stack.enter_context(block.register_forward_hook(lambda block, *_: restore(block.parameters())))
        yield


@torch.no_grad()
def _merge(wrapped: Any, adapter: PeftAdapter) -> None:
    """A changed weight gets a new parameter, so a change to the LM head alone unties it from the embedding."""
    head, embedding = wrapped.get_output_embeddings(), wrapped.get_input_embeddings()
    tied = head is not None and head.weight is embedding.weight
    for name, module in wrapped.named_modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            merged = adapter.merge(f"{name}.{key}", parameter, transposed=is_transposed(module))
            if merged is not parameter:
                setattr(module, key, nn.Parameter(merged))
    if tied and torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight


def _called_modules(wrapped: PreTrainedModel) -> set[str]:
    """The names of the modules that a forward pass on text calls."""
    called: set[str] = set()
    names = {module: name for name, module in wrapped.named_modules()}
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(names[module])) for module in names]
    try:
        wrapped(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
    except Exception as error:  # a model that needs an image can fail in any way
        raise ValueError(f'a "{wrapped.config.model_type}" model cannot run on text alone ({error})') from error
    for hook in hooks:
        hook.remove()
    return called


def _drop_other_modalities(wrapped: PreTrainedModel, called: set[str]) -> list[str]:
    """Remove vision and audio towers and their projectors, and return their names. An export copies the originals."""
    body = wrapped.base_model
    if wrapped.config.get_text_config() is wrapped.config or body is wrapped:
        return []
    dropped = []
    for key, child in list(body.named_children()):
        name = f"{wrapped.base_model_prefix}.{key}"
        if list(child.parameters()) and not any(f"{each}.".startswith(f"{name}.") for each in called):
            setattr(body, key, None)
            dropped.append(name)
    return dropped


def _kept_in_float32(wrapped: Any) -> list[str]:
    """The parameters that `transformers` leaves in float32 when it loads this model in bfloat16."""
    config = copy.deepcopy(wrapped.config)
    config.get_text_config().dtype = torch.bfloat16  # older releases build a wrapper's text model in its own dtype
    with torch.device("meta"):  # some are declared as float32, and others listed by pattern
        empty = type(wrapped)._from_config(config, dtype=torch.bfloat16)
    patterns = [pattern.replace("*", ".*") for pattern in empty._keep_in_fp32_modules_strict or ()]
    return [
        name
        for name, parameter in empty.named_parameters()
        if parameter.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    ]
