"""A vision model's processor from `transformers`, which turns an image into placeholder tokens and pixel values."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from strop.core.errors import InvalidImage, UsageError, nearest
from strop.core.images import Placeholders
from strop.model.hub import base_and_adapters, first_line

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage


class ImageProcessor:
    """A `Processor`. It loads at the first image, so a run on text needs none of its files or dependencies."""

    def __init__(self, folder: Path, config: PreTrainedConfig, options: Mapping[str, Any] | None = None) -> None:
        self._folder, self._config, self._options = folder, config, dict(options or {})
        self.placeholder_id: int = config.image_token_id
        self.placeholders = lru_cache(maxsize=4096)(self._placeholders)

    @property
    def marker(self) -> str:
        return str(self._processor.image_token)

    @property
    def chat_template(self) -> str | None:
        return template if isinstance(template := self._processor.chat_template, str) else None

    def __call__(self, pixels: "PilImage") -> Mapping[str, Any]:
        """The model's inputs for a prompt that is only this image."""
        processor = self._processor
        try:
            options = {"add_special_tokens": False, "return_tensors": "pt", **self._options}
            return processor(text=[self.marker], images=[[pixels]], **options)
        except Exception as error:  # it checks shapes and options in many ways
            hint = " Check processor_kwargs." if self._options else ""
            raise InvalidImage(
                f"The model's processor refuses an image of {pixels.width} × {pixels.height} pixels: "
                f"{first_line(error)}.{hint}"
            ) from error

    def _placeholders(self, size: tuple[int, int]) -> Placeholders:
        """They depend only on the image's size."""
        import PIL.Image

        inputs = self(PIL.Image.new("RGB", size))
        token_ids, grid = inputs["input_ids"][0].tolist(), None
        if "image_grid_thw" in inputs:
            _, rows, columns = (inputs["image_grid_thw"][0] // self._config.vision_config.spatial_merge_size).tolist()
            grid = rows, columns
        text = self._processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return Placeholders(text, token_ids.count(self.placeholder_id), grid)

    @cached_property
    def _processor(self) -> Any:
        from transformers import PROCESSOR_MAPPING, Idefics3Config

        base, adapters = base_and_adapters(self._folder)
        source = next((each for each in reversed(adapters) if any(each.glob("*processor_config.json"))), base)
        # SmolVLM2's processor is that of Idefics3 with videos added, and does not load without num2words for those.
        kind = Idefics3Config if self._config.model_type == "smolvlm" else type(self._config)
        own = {name: value for name, value in self._options.items() if name == "image_seq_len"}  # a call ignores it
        try:
            processor = without_video(PROCESSOR_MAPPING[kind]).from_pretrained(source, **own)
        except Exception as error:  # such as a missing file or package
            raise UsageError(f"The image processor in {source} cannot be loaded: {first_line(error)}.") from error
        known = {*processor.image_processor.valid_kwargs.__annotations__, "images_kwargs", "image_seq_len"}
        for name in sorted(self._options.keys() - known):  # transformers would only warn
            raise UsageError(f'processor_kwargs: this model\'s processor has no "{name}". {nearest(name, known)}')
        return processor


def without_video(processor_class: Any) -> Any:
    """A subclass that has no video processor, because those need torchvision."""
    attributes = processor_class.get_attributes()
    if "video_processor" not in attributes:
        return processor_class

    class ImagesOnly(processor_class):  # type: ignore[misc]
        # `from_pretrained` passes only the saved options that are named here.
        def __init__(
            self, image_processor: Any, tokenizer: Any, chat_template: Any = None, image_seq_len: int | None = None
        ) -> None:
            options = {"image_seq_len": image_seq_len} if image_seq_len else {}
            super().__init__(image_processor, tokenizer, None, chat_template=chat_template, **options)

        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    return ImagesOnly
