"""A row's images: find them in its columns, locate their files, and put them in its messages."""

import base64
import logging
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from strop.chat.prefill import is_rendered
from strop.core.errors import InvalidImage
from strop.core.images import MAX_IMAGES, digest_of, is_data_url, is_image_part, is_pil, source_of
from strop.core.message import Message, image_parts, replace_images, with_digests
from strop.core.paths import start_directory
from strop.data.columns import FILE_NAME_COLUMNS, IMAGE_COLUMNS, IMAGE_SERIES, USUAL_COLUMNS, has_value, listed
from strop.data.rows import Row
from strop.data.tasks import InvalidRow

ROWS_AHEAD = 64
MAX_THREADS = 8  # each holds a decoded image

_SUFFIX = r"\.(?:png|jpe?g|jfif|gif|webp|bmp|svg|tiff?|ppm|avif|heic)"
_FILE_NAME = re.compile(rf"\S{{1,300}}{_SUFFIX}", re.IGNORECASE)
_BETWEEN_FILES = re.compile(rf"({_SUFFIX})\s*[,;|\n]\s*", re.IGNORECASE)
_MEDIA_FILE = re.compile(rf"^data:|^https?://|(?:{_SUFFIX}|\.(?:mp[34]|wav|flac|webm))\b|^[\[{{]", re.IGNORECASE)
_MEDIA_MARKER = re.compile(r"<\|?(image|video|audio)[ _]?\d*\|?>")
_MARKER = re.compile(r"\n?<image>\n?")  # the chat template writes its own separators
_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/\s]{30,}={0,2}\s*", re.ASCII)  # JPEG, PNG, GIF, WebP
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=\\]*")


def is_media(value: Any, text: str) -> bool:
    """Whether a cell names or holds media. `text` is the prompt. A column "image" may also name a container's image."""
    if isinstance(value, list | tuple | dict | bytes | os.PathLike) or _is_embedded(value):
        return True
    return bool(_MEDIA_FILE.search(str(value)) or _MEDIA_MARKER.search(text))


def sources_in(value: Any) -> list[Any]:
    """The images in a cell, which may hold a list, or a list saved as text."""
    if isinstance(value := listed(value), str) and not is_data_url(value) and "://" not in value:
        value = _BETWEEN_FILES.sub("\\1\0", value).split("\0")
    items = value if isinstance(value, list | tuple) else [value]
    return [source for item in items if (source := _unwrapped(item)) is not None]


def _unwrapped(value: Any) -> Any:
    """A path, a URL, bytes or a PIL image, or None for an empty value."""
    if isinstance(value, Mapping):
        keys = ("bytes", "image", "image_url", "url", "path")
        if not value or not value.keys().isdisjoint(keys):
            return next((source for key in keys if (source := _unwrapped(value.get(key))) is not None), None)
    if isinstance(value, str):
        return value.strip() or None
    return value if is_pil(value) or (has_value(value) and value != b"") else None


def image_part(part: Any) -> dict[str, Any] | None:
    """A part of a message's content in one layout, or None if it is no image. A placeholder's "image" is None."""
    if not isinstance(part, Mapping):
        return None
    is_untyped = not part.get("type") and not part.get("text") and not part.keys().isdisjoint(("image", "image_url"))
    if not (is_image_part(part) or is_untyped or part.get("type") == "input_image"):
        return None
    source = _unwrapped({"image": None, **part})
    return {"type": "image", "image": source} | ({"index": part.get("index")} if source is None else {})


def parts_of(message: Message) -> list[Any]:
    content = message.get("content")
    return list(content) if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def with_images(row: Row, messages: list[Message]) -> list[Message]:
    """The messages with the images of the row's columns. Every image is checked, and a path is made absolute."""
    if IMAGE_COLUMNS.keys().isdisjoint(row.values) and not image_parts(messages):
        return messages
    try:
        columns = _image_columns(row, "\n".join(message.content for message in messages))
        names = [name for name in row.values if name in IMAGE_COLUMNS and name not in FILE_NAME_COLUMNS]
        for name in () if columns else filter(lambda name: sources_in(row.values[name]), names):
            row.report(f"unused {name}", f'the column "{name}" is not used: {row.values[name]!r:.60} is no image file.')
        messages = [replace_images(message, lambda part: _with_file(row, part)) for message in messages]
        sources = [_located(row, source) for found in columns.values() for source in found]
        messages = placed(messages, sources, has_column=bool(names), subject="it ")
        if (count := len(image_parts(messages))) > MAX_IMAGES:
            raise InvalidRow(f"it has {count:,} images, and the limit is {MAX_IMAGES}.")
        for part in image_parts(messages):
            digest_of(part["image"])
    except InvalidImage as error:
        raise InvalidRow(f"{str(error)[0].lower()}{str(error)[1:]}") from None
    if count and is_rendered(messages[0].content):
        raise InvalidRow("it has an image, and a prompt that a chat template has rendered. Give the plain question.")
    if count:
        origin = ", ".join(f'"{name}"' for name in columns) or "the messages"
        row.report("images", f"the model is shown the images in {origin}.", logging.INFO)
    return messages


def placed(
    messages: list[Message], sources: Sequence[Any], has_column: bool = True, subject: str = ""
) -> list[Message]:
    """Put images in the placeholder parts, or else at the `<image>` markers, or else before the first user text.

    In a row that has no column for images, `<image>` is ordinary text. `subject` starts an error's message.
    """
    own = [part["image"] for part in image_parts(messages)]
    if not any(source is None for source in own):
        if own and sources:  # some data sets have each image in both places
            shown = set(map(digest_of, own))
            sources = [source for source in sources if digest_of(source) not in shown]
        if sources or (has_column and not own):
            messages = list(map(_with_placeholders, messages))
    indices = [part.get("index") for part in image_parts(messages) if part["image"] is None]
    if sources and not indices:
        first = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
        parts = [*({"type": "image", "image": source} for source in sources), *parts_of(messages[first])]
        return [*messages[:first], Message(messages[first], content=parts), *messages[first + 1 :]]
    if len(indices) != len(sources):
        raise InvalidRow(
            f"{subject}has {len(indices)} image placeholder{'s' * (len(indices) != 1)} and {len(sources)} "
            f"image{'s' * (len(sources) != 1)}. Give one image for each placeholder."
        )
    is_indexed = all(index in indices for index in range(len(sources)))
    remaining = iter([sources[int(index or 0)] for index in indices] if is_indexed else sources)

    def filled(part: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"type": "image", "image": next(remaining)} if part["image"] is None else part

    return [replace_images(message, filled) for message in messages]


def _with_placeholders(message: Message) -> Message:
    if message.role == "assistant" or "<image>" not in message.content:
        return message
    parts = []
    for part in parts_of(message):
        if is_image_part(part):
            parts.append(part)
            continue
        for index, text in enumerate(_MARKER.split(part["text"])):
            parts += [{"type": "image", "image": None}] * (index > 0) + [{"type": "text", "text": text}] * bool(text)
    return Message(message, content=parts)


def _image_columns(row: Row, text: str) -> dict[str, list[Any]]:
    """The images by column: those of a series such as image_1, image_2, or else of one column.

    Columns such as "image" and "image_url" are taken for forms of the same image, and the most direct is used.
    """
    found: dict[str, list[Any]] = {}
    for name in sorted(row.values.keys() & IMAGE_COLUMNS.keys(), key=IMAGE_COLUMNS.__getitem__):
        if not (sources := sources_in(value := row.values[name])):
            continue
        if name in FILE_NAME_COLUMNS:
            if row.path and row.path.stem.lower() == "metadata" and is_media(value, ""):
                found[name] = sources
        elif is_media(value, text) or _file(row, str(value)):
            found[name] = sources
    if not IMAGE_SERIES.isdisjoint(found):
        return {name: sources for name, sources in found.items() if name in IMAGE_SERIES or name == "image"}

    def distance(name: str) -> int:
        first = found[name][0]
        return 0 if _is_embedded(first) else 2 if "://" in str(first) else 1

    return {name: found[name] for name in sorted(found, key=distance)[:1]}


def _is_embedded(source: Any) -> bool:
    if isinstance(source, str):
        return is_data_url(source) or bool(_BASE64.fullmatch(source))
    return isinstance(source, bytes) or is_pil(source)


def _with_file(row: Row, part: Mapping[str, Any]) -> Mapping[str, Any]:
    return part if part["image"] is None else {"type": "image", "image": _located(row, part["image"])}


def _located(row: Row, source: Any) -> Any:
    """The source in a form that `load_image` reads from any directory."""
    if not isinstance(source, str | os.PathLike) or is_data_url(source):
        return source
    if _BASE64.fullmatch(name := str(source).removeprefix("file://")):
        with suppress(ValueError):
            return base64.b64decode(name)
    if "://" in name[:16]:
        return name  # which `load_image` refuses
    if file := _file(row, name):
        return file
    folders = "" if os.path.isabs(name) else f" in {' or '.join(_folders(row))}"  # noqa: PTH117
    raise InvalidRow(f'there is no image file "{name:.200}"{folders}.')


def _folders(row: Row) -> list[str]:
    own = [row.path if row.path.is_dir() else row.path.parent] if row.path else []
    return list(dict.fromkeys(map(str, [*own, start_directory()])))


def _file(row: Row, name: str) -> str | None:
    """The file of this name, which may be written as on Windows, or with its accents in another Unicode form."""
    spellings = (name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")))
    files = (os.path.join(folder, os.path.expanduser(each)) for folder in _folders(row) for each in spellings)  # noqa: PTH111, PTH118
    return next(filter(os.path.isfile, files), None)  # unlike `Path.is_file`, this accepts any text


def warn_of_other_images(row: Row) -> None:
    """Warn if a file's first row has an image in a column whose name does not say that the model should see it."""
    if "other images" in row.reported:
        return
    row.reported.add("other images")
    used = _image_columns(row, "<image>")
    for name, value in row.values.items():
        first = value[0] if isinstance(value, list) and value else value
        is_image = is_pil(first) or (isinstance(first, dict) and first.keys() == {"bytes", "path"})
        is_image = is_image or (isinstance(first, str) and bool(_FILE_NAME.fullmatch(first) or _is_embedded(first)))
        if is_image and name not in USUAL_COLUMNS and not (used and name in IMAGE_COLUMNS):
            row.report(
                f"unused {name}",
                f'the model is not shown the images in the column "{name}". If it should be, name the column "image", '
                'or "image_1", "image_2" and so on.',
            )


def without_image_data(value: Any) -> Any:
    """The value with None for each embedded image file, and without the data URLs in its text."""
    if isinstance(value, dict):
        return {key: without_image_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_image_data, value))
    if isinstance(value, str):
        return None if _BASE64.fullmatch(value) else _DATA_URL.sub("", value)
    return None if isinstance(value, bytes) else value


def image_keys(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """What tells the messages' images apart: the digest of each, or the address of one that an endpoint fetches."""
    parts = image_parts(map(with_digests, messages))
    return [str(part.get("digest") or source_of(part)) for part in parts]


def decoding_ahead(rows: Iterable[Row], wanted: Callable[[Row], bool] = lambda row: True) -> Iterator[Row]:
    """Yield the rows. Once one has had an image, threads decode those of the next rows, whose digests are cached."""

    def decode(row: Row) -> None:
        with suppress(InvalidRow, InvalidImage):  # reported in the row's turn
            if wanted(row):
                cells = (cell for cell in row.values.values() if isinstance(cell, list))
                parts = image_parts(item for cell in cells for item in cell if isinstance(item, dict))
                inline = [_unwrapped(source_of(part)) for part in parts]
                for source in inline + [each for found in _image_columns(row, "").values() for each in found]:
                    if source is not None and not is_pil(source):
                        digest_of(_located(row, source))

    rows = iter(rows)
    for row in rows:
        if "images" not in row.reported:
            yield row
            continue
        ahead = [row, *islice(rows, ROWS_AHEAD)]
        # Decoding changes the warning filters, which threads cannot restore safely.
        with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
            list(pool.map(decode, ahead))
        yield from ahead
