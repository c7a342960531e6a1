"""Images in requests. They come only as data URLs, and are decoded outside the event loop."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from pydantic import AfterValidator

from strop.chat.template import Template
from strop.core.images import MAX_IMAGES, Image, image_from_url, is_data_url, source_of
from strop.core.message import image_parts

_DECODERS = ThreadPoolExecutor(2, "strop-images")  # few, because the largest image takes about a GiB to decode


def _only_data(url: str) -> str:
    if not is_data_url(url):
        raise ValueError("the server fetches no URL and reads no file. Send the image as data:image/png;base64,DATA")
    return url


DataUrl = Annotated[str, AfterValidator(_only_data)]


async def decoded(urls: Sequence[str], template: Template) -> list[Image]:
    """Check each image and find its placeholders. Both are cached, so that a prompt can then be built quickly."""

    def decode(url: str) -> Image:
        template.processor.placeholders((image := image_from_url(url)).size)
        return image

    return [await asyncio.wrap_future(_DECODERS.submit(decode, url)) for url in urls]


async def decode_ahead(messages: Iterable[Mapping[str, Any]], template: Template) -> None:
    """Call this before rendering a client's messages."""
    if len(parts := image_parts(messages)) <= MAX_IMAGES:  # rendering refuses more
        await decoded([source_of(part) for part in parts], template)
