"""A vision model's frozen tower, and the inputs that images give to its decoder."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig

from strop.core.errors import UsageError
from strop.core.images import Image, ImageSpan
from strop.core.lru import LruCache
from strop.model.architectures import VISION_FAMILIES
from strop.model.files import short_name
from strop.model.processor import ImageProcessor

FEATURE_CACHE_BYTES = 2**31  # in the host's memory
TOWER_MODULES = ("vision_model.", "connector.", "visual.", "vision_tower.", "multi_modal_projector.")


class Segment(NamedTuple):
    """Positions `start` to `end` (exclusive) of a sequence. A forward pass runs several, one after another."""

    token_ids: Sequence[int] | NDArray[np.integer]
    images: Sequence[ImageSpan]
    start: int
    end: int


@dataclass(frozen=True)
class ImageInputs:
    """What images change in one forward pass.

    `features` is [levels, len(rows), hidden_size]. Level 0 replaces the embeddings of the tokens at `rows`. Qwen3-VL
    has further levels ("DeepStack"), and level i is added to those tokens after layer i − 1.
    """

    rows: Tensor
    features: Tensor
    positions: NDArray[np.int64] | None
    """With M-RoPE, each token's rotary position in time, rows and columns: [3, tokens]."""
    bidirectional: Sequence[range]
    """Runs of tokens in which each also attends to the later ones."""


class Vision:
    """The tower is loaded at the first image. Its weights never change, so every copy of a model shares it."""

    def __init__(
        self,
        config: PreTrainedConfig,
        stored: Mapping[str, Tensor],
        processor: ImageProcessor,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.processor = processor
        self.bidirectional = VISION_FAMILIES[config.model_type].bidirectional
        self.encoded = 0  # how many times the tower has run
        self._config, self._stored, self._device, self.dtype = config, stored, device, dtype
        self._cache: LruCache[str, Tensor] = LruCache(FEATURE_CACHE_BYTES, lambda features: features.nbytes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def check(self, token_ids: Sequence[int] | NDArray[np.integer], images: Sequence[ImageSpan]) -> None:
        """Raise an error unless each span holds the placeholders that this model's processor gives its image."""
        end = 0
        for span in images:
            placeholders = self.processor.placeholders(span.image.size)
            found = len(self._places(token_ids, span)) if end <= span.start < span.end <= len(token_ids) else 0
            if found != placeholders.count or (placeholders.grid and found != span.end - span.start):
                raise UsageError(
                    f"Tokens {span.start} to {span.end} hold {found} placeholders, and this model's processor gives "
                    f"their image {placeholders.count}. Every role needs the same model and processor_kwargs."
                )
            end = span.end

    def inputs(self, segments: Iterable[Segment]) -> ImageInputs:
        rows: list[NDArray[np.int64]] = [np.zeros(0, dtype=np.int64)]
        features, positions, bidirectional, first_row = [], [], [], 0
        for token_ids, images, start, end in segments:
            for span in (span for span in images if span.start < end and start < span.end):
                places = self._places(token_ids, span)
                first, last = places.searchsorted([start, end])
                rows.append(places[first:last] - start + first_row)
                features.append(self.features(span.image)[:, first:last])
                if self.bidirectional and last > first:
                    runs = np.split(rows[-1], np.flatnonzero(np.diff(rows[-1]) > 1) + 1)
                    bidirectional += [range(run[0], run[-1] + 1) for run in runs]
            if self._has_mrope:
                positions.append(self._mrope_positions(images, start, end))
            first_row += end - start
        return ImageInputs(
            torch.as_tensor(np.concatenate(rows), device=self._device),
            (torch.cat(features, dim=1) if features else torch.empty(0)).to(self._device).float(),
            np.concatenate(positions, axis=1) if positions else None,
            bidirectional,
        )

    def features(self, image: Image) -> Tensor:
        """[levels, placeholders, hidden_size]. Each image runs alone, so that its features depend on no other."""
        if (features := self._cache.get(image.digest)) is None:
            with torch.inference_mode(False), torch.no_grad():  # the trainer may use what the sampler computed
                self._cache.put(image.digest, features := self._encode(image))
            self.encoded += 1
        return features

    def _encode(self, image: Image) -> Tensor:
        inputs = self.processor(image.pixels())
        pixels = inputs["pixel_values"].to(self._device, self.dtype)
        shapes = {
            key: inputs[key].to(self._device) for key in ("pixel_attention_mask", "image_grid_thw") if key in inputs
        }
        output = self._tower.get_image_features(pixels, **shapes, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        flat = (torch.cat(list(each)) if not isinstance(each, Tensor) else each for each in levels)
        features = torch.stack([each.flatten(0, -2) for each in flat]).cpu()
        if features.shape[1] != (count := self.processor.placeholders(image.size).count):
            raise UsageError(
                f"The vision tower gives an image {features.shape[1]} tokens, and the processor gives it {count}. "
                "Check processor_kwargs."
            )
        return features

    def _places(self, token_ids: Sequence[int] | NDArray[np.integer], span: ImageSpan) -> NDArray[np.int64]:
        """The positions of an image's placeholders. Other tokens may come between its tiles."""
        is_placeholder = np.asarray(token_ids[span.start : span.end]) == self.processor.placeholder_id
        return span.start + np.flatnonzero(is_placeholder)

    @property
    def _has_mrope(self) -> bool:
        return hasattr(self._config.vision_config, "spatial_merge_size")

    def _mrope_positions(self, images: Sequence[ImageSpan], start: int, end: int) -> NDArray[np.int64]:
        """An image's tokens count its rows and columns, so the text after it continues from its longer side."""
        places = np.arange(start, end)
        positions, skipped = np.tile(places, (3, 1)), 0
        for span in images:
            rows, columns = self.processor.placeholders(span.image.size).grid or (0, 0)
            if span.start < end and start < span.end:
                inside = (span.start <= places) & (places < span.end)
                row, column = np.divmod(places[inside] - span.start, columns)
                positions[:, inside] = span.start - skipped + np.stack([0 * row, row, column])
            skipped += (own := rows * columns - max(rows, columns))
            positions[:, max(span.end - start, 0) :] -= own
        return positions

    @cached_property
    def _tower(self) -> Any:
        """The model of `transformers`, with an empty text model."""
        config = copy.deepcopy(self._config)
        text = config.get_text_config()
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        if getattr(text, "layer_types", None):
            text.layer_types = []
        tensors = {name: self._stored[name].clone() for name in self._stored if in_tower(name)}
        model_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with _quiet(), torch.random.fork_rng([]):  # it reports the text model's weights as missing, and draws new ones
            model, report = model_class.from_pretrained(
                None, config=config, state_dict=tensors, dtype=self.dtype, output_loading_info=True
            )
        if missing := list(filter(in_tower, report["missing_keys"])):
            raise UsageError(f"The model cannot take images, because its weights lack {min(missing)}.")
        return model.base_model.to(self._device).requires_grad_(False)


def in_tower(name: str) -> bool:
    return short_name(name).startswith(TOWER_MODULES)


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
