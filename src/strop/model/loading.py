"""Load a model and its tokenizer from a folder in Hugging Face format."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from strop.core.errors import UsageError
from strop.model import decoder
from strop.model.architectures import VISION_FAMILIES, Architecture, decoder_config, describe
from strop.model.checkpoint import CheckpointAdapter
from strop.model.experts import StackedLinear
from strop.model.files import TensorFiles, read_origin, read_tensors, short_name, tokenizer_folder
from strop.model.hub import CheckpointBase, base_and_adapters, checkpoint_files, first_line, weight_files
from strop.model.lazy_imports import import_validators
from strop.model.lora import is_transposed
from strop.model.model import Model, StoredWeights, context_tokens_of, eos_token_ids_of, hf_name
from strop.model.peft_format import PeftAdapter
from strop.model.processor import ImageProcessor
from strop.model.quantization import DequantizedTensors, QuantizedWeight, is_quantized, quantizable, replace_layers
from strop.model.shards import fill_shard, joined, local_shard
from strop.model.vision import Vision

Shard = Callable[[Model], None]
Weights = Iterable[tuple[str, Sequence[Tensor]]]  # each parameter's name, and its pieces as `fill_shard` takes them

transformers.logging.disable_progress_bar()  # they would disturb strop's own progress display
import_validators()


def load_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    with reading(folder):
        source = tokenizer_folder(folder)
        # The model's type can decide the tokenizer's class, and an adapter's folder has no config.json.
        options = {} if (source / "config.json").is_file() else {"config": read_config(folder)}
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer loads empty
            raise ValueError("it has no tokenizer files")
        return tokenizer


def load_processor(folder: Path, options: Mapping[str, Any] | None = None) -> ImageProcessor | None:
    """None unless strop can give the model images. `options` are `processor_kwargs`."""
    with reading(folder):
        config = read_config(folder)
    takes_images = config.model_type in VISION_FAMILIES and describe(decoder_config(config))
    return ImageProcessor(folder, config, options) if takes_images else None


def load_model(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype | None = torch.float32,
    shard: Shard | None = None,
    *,
    frozen: bool = False,
    quantize: str | None = None,
    processor_kwargs: Mapping[str, Any] | None = None,
) -> Model:
    """Load the model in `folder`. A PEFT adapter or a checkpoint is merged into its base model.

    `frozen` promises that the weights will not change. A `dtype` of None is for export: a `Decoder`'s weights then stay
    memory-mapped, as they are stored, or on the meta device if they are stored in parts or quantised. `quantize` is
    as `lora.quantize`.
    """
    with reading(folder):
        base, on_top = base_and_adapters(folder)
        config = read_config(folder)
        adapters = [CheckpointAdapter(each) if checkpoint_files(each) else PeftAdapter(each) for each in on_top]
        stored: Mapping[str, Tensor] = (TensorFiles if dtype else read_tensors)(weight_files(base))
        origin = read_origin(folder)
        if is_quantized(config):
            stored, origin = DequantizedTensors(stored), replace(origin, tensors=DequantizedTensors(origin.tensors))
            for each in (config, config.get_text_config()):
                vars(each).pop("quantization_config", None)
        model = build_model(config, stored, device, dtype, shard, adapters, frozen=frozen, quantize=quantize)
        for adapter in adapters:
            if unused := adapter.unused():
                raise ValueError(
                    f"the adapter's {min(unused)} fits no weight of the text model in {base}; check that this is its "
                    "base, or merge it with PEFT's merge_and_unload"
                )
        model.generation, model.origin = _read_generation(folder, config), origin
    if dtype and config.model_type in VISION_FAMILIES and isinstance(model, decoder.Decoder):
        model.vision = Vision(config, origin.tensors, ImageProcessor(folder, config, processor_kwargs), device, dtype)
    return model


def build_model(
    config: PreTrainedConfig,
    stored: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype | None,
    shard: Shard | None = None,
    adapters: Sequence[PeftAdapter] = (),
    *,
    frozen: bool = False,
    quantize: str | None = None,
) -> Model:
    """Build the native `Decoder` if it supports the architecture, and else an `HFModel`.

    `shard` shards a model across ranks. It gets the model empty, and each rank then copies in only its own shard.
    """
    model: Model
    # From the first adapter that was trained on a quantised base, merging needs to know the model's layers.
    first = next((index for index, adapter in enumerate(adapters) if adapter.quantize), len(adapters))
    adapters, later_adapters = adapters[:first], adapters[first:]
    if architecture := describe(text_config := decoder_config(config)):
        model, weights = _empty_decoder(text_config, architecture, stored, adapters, later_adapters)
        if family := VISION_FAMILIES.get(config.model_type):
            model.text_model = family.text_model
    else:
        from strop.model.hf_model import load_hf_model  # importing the modelling code of `transformers` takes seconds

        model = load_hf_model(copy.deepcopy(config), stored, adapters)
        loaded = {name: parameter.data for name, parameter in model.named_parameters()}
        weights = ((name, [loaded.pop(name)]) for name in list(loaded))
    if later_adapters:
        weights = _merged_after_quantizing(model, weights, later_adapters)
    if dtype is None:
        if isinstance(stored, DequantizedTensors) and isinstance(model, decoder.Decoder):
            return model
        whole = {name: pieces[0] for name, pieces in weights if len(pieces) == 1}
        _replace_parameters(model, lambda name, parameter: whole.get(name, parameter))
        return model
    _replace_parameters(  # on the meta device, `empty_like` would import SymPy
        model, lambda name, each: torch.empty(each.shape, dtype=model.dtype_of(name, dtype), device="meta")
    )
    if (
        frozen
        and not (shard or adapters or later_adapters or quantize)
        and device.type == "cpu"
        and dtype is torch.float32
    ):
        _keep_experts_as_stored(model, stored)
    _fill(model, weights, device, shard, quantize)
    return model


def _merged_after_quantizing(model: Model, weights: Weights, adapters: Sequence[PeftAdapter]) -> Weights:
    """Merge each adapter into the weights that it was trained on, which may have been rounded by quantising."""
    layers, shapes = quantizable(model), {name: each.shape for name, each in model.named_parameters()}
    transposed = {f"{name}.weight" for name, layer in model.named_modules() if is_transposed(layer)}

    def merged(name: str, pieces: Sequence[Tensor]) -> Tensor:
        weight = joined(pieces, shapes[name])
        for adapter in adapters:
            if adapter.quantize and name in layers:
                weight = QuantizedWeight(weight, adapter.quantize, weight.device).dequantize(torch.float32)
            weight = adapter.merge(hf_name(name), weight, transposed=name in transposed)
        return weight

    return ((name, [merged(name, pieces)]) for name, pieces in weights)


def _replace_parameters(model: Model, new: Callable[[str, Tensor], Tensor]) -> None:
    """Parameters that are tied stay so."""
    replacements = {each: nn.Parameter(new(name, each.data)) for name, each in model.named_parameters()}
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, replacements[parameter])


def _keep_experts_as_stored(model: Model, stored: Mapping[str, Tensor]) -> None:
    """Experts hold most of a mixture's weights. The CPU kernel widens bfloat16 as it reads, which changes no result."""
    weights = StoredWeights(model, stored)
    for name, layer in model.named_modules():
        if isinstance(layer, StackedLinear) and {p.dtype for p in weights.pieces(f"{name}.weight")} == {torch.bfloat16}:
            layer.weight, layer.widened = nn.Parameter(layer.weight.bfloat16()), True


def _fill(model: Model, weights: Weights, device: torch.device, shard: Shard | None, quantize: str | None) -> None:
    """Allocate an empty model on the device, and copy in one weight at a time."""
    buffers = {name: buffer.to(device, copy=True) for name, buffer in model.named_buffers(remove_duplicate=False)}
    quantized = replace_layers(model) if quantize else {}
    if shard:
        shard(model)
        model.to_empty(device=device)
    else:  # `to_empty` would untie plain tensors
        _replace_parameters(
            model, lambda name, each: each if name in quantized else each.new_empty(each.shape, device=device)
        )
    for name, buffer in buffers.items():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, buffer)
    parameters = dict(model.named_parameters())
    for name, pieces in weights:
        parameter = parameters.pop(name)
        if quantize and name in quantized:
            quantized[name].quantized = QuantizedWeight(joined(pieces, parameter.shape), quantize, device)
        else:
            fill_shard(parameter, pieces)
    for added in parameters.values():  # parameters that `shard` added: LoRA, or a value head
        local_shard(added).zero_()


def read_config(folder: Path) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(base_and_adapters(folder)[0], trust_remote_code=False)


def read_limits(folder: Path) -> tuple[int, frozenset[int]]:
    """The model's context length and end-of-sequence tokens, read without loading its weights."""
    with reading(folder):
        config = read_config(folder)
        return context_tokens_of(config), eos_token_ids_of(_read_generation(folder, config))


def check_embedded(model: Model, token_id: int) -> None:
    """Raise an error if `token_id` is in the tokenizer but beyond the model's embedding matrix.

    This is checked on use and not at load time, because the model works as long as that token never appears.
    """
    if token_id >= model.vocabulary_size and (token := _tokens(model.origin.folder).get(token_id)):
        raise UsageError(
            f"The tokenizer has the token {token!r} (id {token_id}), but the model's embedding has only "
            f"{model.vocabulary_size} rows. Call resize_token_embeddings(len(tokenizer)) and save the model again, "
            "or keep the token out of the text."
        )


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UsageError(f"The model in {folder} does not fit in the device's memory.") from None
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"The model in {folder} cannot be loaded: {first_line(error)}.") from error


@lru_cache(maxsize=1)
def _tokens(folder: Path) -> dict[int, str]:
    return {token_id: token for token, token_id in load_tokenizer(folder).get_vocab().items()}


def _read_generation(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    base, adapters = base_and_adapters(folder)
    own = [each for each in (base, *adapters) if (each / "generation_config.json").is_file()]
    generation = GenerationConfig.from_pretrained(own[-1]) if own else GenerationConfig.from_model_config(config)
    if checkpoint_files(folder) and (added := CheckpointBase.read(folder).stop_id) is not None:
        generation.eos_token_id = [*eos_token_ids_of(generation), added]
    return generation


def _empty_decoder(
    config: PreTrainedConfig,
    architecture: Architecture,
    stored: Mapping[str, Tensor],
    adapters: Sequence[PeftAdapter],
    later_adapters: Sequence[PeftAdapter],
) -> tuple[decoder.Decoder, Weights]:
    """A decoder without weights, and an iterator that reads its weights lazily.

    `later_adapters` are merged here only into tied weights, because they may untie them.
    """

    def merged(name: str, tensor: Tensor) -> Tensor:
        for adapter in (*adapters, *later_adapters) if name in keys.values() else adapters:
            tensor = adapter.merge(hf_name(name), tensor)
        return tensor

    tied, keys, was_tied = {}, {}, config.tie_word_embeddings
    if was_tied:  # as in transformers: accept either name, and untie them if they differ
        keys = {short_name(name): name for name in (decoder.EMBEDDING, decoder.HEAD)}
        found = {keys[key]: stored[name] for name in stored if (key := short_name(name)) in keys}
        if (either := found.get(decoder.EMBEDDING, found.get(decoder.HEAD))) is None:
            raise ValueError(f"its weights lack {decoder.EMBEDDING}")
        tied = {name: merged(name, found.get(name, either)) for name in keys.values()}
        config.tie_word_embeddings = tied[decoder.EMBEDDING] is tied[decoder.HEAD] or torch.equal(*tied.values())
    model = decoder.Decoder(config, architecture)
    model.untied, weights = was_tied and not config.tie_word_embeddings, StoredWeights(model, stored)

    def pieces(name: str) -> Sequence[Tensor]:
        if name in tied:
            return [tied.pop(name)]
        return [merged(name, weights[name])] if adapters else weights.pieces(name)

    return model, ((name, pieces(name)) for name in list(model.state_dict()))
