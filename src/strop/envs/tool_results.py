"""Convert what a tool returns to the content of a tool message: text, or parts with images for a vision model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from strop.core.errors import InvalidImage
from strop.core.images import Image, is_data_url, is_image_part, is_pil, load_image, source_of, url_part
from strop.core.message import IMAGE_NAME
from strop.core.task import jsonable, to_json

Piece = str | Image


@dataclass(frozen=True)
class MCPResult:
    """The result of an MCP tool, as JSON."""

    result: Mapping[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(map(str, self.pieces(with_images=False)))

    def pieces(self, with_images: bool) -> list[Piece]:
        """Content that the model cannot be given is only named."""
        pieces: list[Piece] = []
        for block in self.result.get("content") or ():
            if with_images and block.get("type") == "image":
                pieces.append(_loaded(f"data:;base64,{block.get('data')}"))
            else:
                text = (block.get("resource") or block).get("text")
                pieces.append(f"[{block.get('uri') or block.get('type')}]" if text is None else text)
        if not pieces and (structured := self.result.get("structured_content")) is not None:
            return [to_json(structured, ensure_ascii=False)]
        return pieces


def pieces_of(value: Any, with_images: bool) -> list[Piece]:
    """The texts and images of a tool's result. Any value without images is one text, which is JSON if need be."""
    if isinstance(value, MCPResult):
        return value.pieces(with_images)
    items = value if isinstance(value, list | tuple) else [value]
    if not with_images or all(_image_source(item) is None for item in items):
        return _as_json(value, with_images)
    pieces: list[Piece] = []
    for item in items:
        match item:
            case {"type": "text", "text": str(text)}:
                pieces.append(text)
            case _:
                pieces += _as_json(item, with_images) if (source := _image_source(item)) is None else [_loaded(source)]
    return pieces


def content_of(pieces: Sequence[Piece], max_chars: int) -> str | list[dict[str, Any]]:
    """Adjacent texts become lines of one text. Text beyond `max_chars` in all is cut, and images are kept."""
    parts: list[dict[str, Any]] = []
    room = max_chars
    for are_images, run in groupby(pieces, lambda piece: isinstance(piece, Image)):
        if are_images:
            parts += [url_part(image) for image in run if isinstance(image, Image)]
            continue
        if kept := (text := "\n".join(map(str, run)))[: max(room, 0)]:
            parts.append({"type": "text", "text": kept})
        room -= len(text)
    if room < 0:
        parts.append({"type": "text", "text": f"\n[{-room} more characters were cut]"})
    return parts if any(map(is_image_part, parts)) else "".join(part["text"] for part in parts)


def _image_source(item: Any) -> Any:
    """None unless the item is an image. A string never names a file, because the model may have written that string."""
    if not is_image_part(item):
        return item if is_pil(item) else None
    source = source_of(item)
    return source if is_pil(source) or is_data_url(source) or isinstance(source, bytes | os.PathLike) else None


def _as_json(value: Any, with_images: bool) -> list[Piece]:
    """A PIL image inside the value is named in the JSON, and follows it."""
    images = {}

    def convert(inner: Any) -> Any:
        if not is_pil(inner):
            return jsonable(inner)
        images[id(inner)] = inner
        return IMAGE_NAME

    text = value if isinstance(value, str) else to_json(value, ensure_ascii=False, default=convert)
    return [text, *map(_loaded, images.values() if with_images else ())]


def _loaded(source: Any) -> Piece:
    try:
        return load_image(source)
    except InvalidImage as error:
        return f"Error: {error}"
