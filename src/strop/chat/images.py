"""Images in a prompt: the placeholder tokens that stand for each, and where those are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from strop.core.errors import InvalidImage, PromptTooLong, UsageError
from strop.core.images import MAX_IMAGES, Image, ImageSpan, Processor, image_from_url, is_link, source_of
from strop.core.message import image_parts


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """The images of messages that hold them as data URLs. No file is read, and nothing is fetched."""
    check_image_count(len(parts := image_parts(messages)))
    for part in parts:
        if is_link(part):
            raise InvalidImage(f"strop does not fetch or draw the image {source_of(part):.100}. Give a file or pixels.")
        if source_of(part) is None:
            raise InvalidImage(f"A message has the image part {dict(part)!r:.80}, which holds no image.")
    return [image_from_url(source_of(part)) for part in parts]


def check_image_count(count: int) -> None:
    """An episode that has collected too many images ends as if it had filled the context."""
    if count > MAX_IMAGES:
        raise PromptTooLong(f"The prompt has {count} images, and the limit is {MAX_IMAGES}.")


def expand_markers(text: str, images: Sequence[Image], processor: Processor) -> str:
    """Replace each marker in a rendered conversation by its image's placeholders."""
    first, *rest = text.split(processor.marker)
    if len(rest) != len(images):
        raise UsageError(
            f"The conversation has {len(images)} images, and the model's chat template shows {len(rest)}. "
            "Move the images to the user's messages."
        )
    pairs = zip(images, rest, strict=True)
    return first + "".join(processor.placeholders(image.size).text + after for image, after in pairs)


def locate_images(
    images: Sequence[Image], token_ids: Sequence[int], processor: Processor, start: int = 0
) -> tuple[ImageSpan, ...]:
    """Give each image in turn its share of the placeholder tokens from `start` on."""
    placeholder = processor.placeholder_id
    places = [place for place in range(start, len(token_ids)) if token_ids[place] == placeholder]
    counts = [processor.placeholders(image.size).count for image in images]
    if len(places) != sum(counts):
        raise UsageError(f"The prompt has {len(places)} placeholder tokens, and its images need {sum(counts)}.")
    spans, used = [], 0
    for image, count in zip(images, counts, strict=True):
        spans.append(ImageSpan(image, places[used], places[used + count - 1] + 1))
        used += count
    return tuple(spans)
