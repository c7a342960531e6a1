"""Images: read them in any form that users give, and identify them by a digest of their pixels.

Inside strop an image travels as OpenAI's `image_url` part with a data URL, so messages stay plain JSON.
Workers import this module, even under another Python, so it imports Pillow only when it reads an image.
"""

import base64
import hashlib
import io
import os
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from strop.core.errors import InvalidImage
from strop.core.lru import LruCache
from strop.core.paths import user_path

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage

MAX_PIXELS = 64_000_000  # of one image
MAX_FILE_BYTES = 2**26
MAX_IMAGES = 64  # in one prompt
WEB_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # which browsers and servers read; any other is converted to PNG
FORMATS = (*WEB_FORMATS, "BMP", "TIFF", "PPM", "AVIF")  # Pillow knows more, and hands some of those to other programs


@dataclass(frozen=True)
class Image:
    """`url` is a data URL. `size` is the width and the height."""

    digest: str
    size: tuple[int, int]
    url: str = field(compare=False, repr=False)

    @property
    def data(self) -> bytes:
        """The bytes of the image's file."""
        return _data_in(self.url)

    def pixels(self) -> "PilImage":
        return _decoded(self.data)[0]


@dataclass(frozen=True)
class ImageSpan:
    """The placeholder tokens from `start` to `end` (exclusive) of a sequence stand for this image."""

    image: Image
    start: int
    end: int


@dataclass(frozen=True)
class Placeholders:
    """What a processor writes for an image: `text`, which has `count` placeholder tokens."""

    text: str
    count: int
    grid: tuple[int, int] | None = None
    """The rows and columns that those form, for a model with M-RoPE."""


class Processor(Protocol):
    """A vision model's processor."""

    @property
    def marker(self) -> str:
        """The token that a chat template writes for an image, and that the processor replaces."""

    @property
    def placeholder_id(self) -> int: ...

    @property
    def chat_template(self) -> str | None: ...

    def placeholders(self, size: tuple[int, int]) -> Placeholders: ...


class _Identity(NamedTuple):
    digest: str
    size: tuple[int, int]
    format: str


_identities: LruCache[bytes, _Identity] = LruCache(2**18)  # by a hash of the file, so that each is decoded only once
_converted: LruCache[str, Image] = LruCache(2**26, lambda image: len(image.url))  # images that had to be made PNG


def load_image(source: Any) -> Image:
    """`source` is a path, a data URL, a file's bytes, a PIL image, or the `bytes` and `path` of a data set's cell."""
    if is_pil(source):
        return _as_png(_upright_rgb(source))
    data, (digest, size, format_name) = _identified(source)
    if format_name not in WEB_FORMATS:
        return _converted.get(digest) or _as_png(_decoded(data)[0])
    return Image(digest, size, _data_url(data, format_name))


def digest_of(source: Any) -> str:
    """The same as `load_image(source).digest`, without encoding anything."""
    return _digest(_upright_rgb(source)) if is_pil(source) else _identified(source)[1].digest


def image_from_url(url: object) -> Image:
    """Unlike `load_image`, this never reads a file, so it is safe for what a client or a model supplies."""
    if not is_data_url(url):
        raise InvalidImage(f"The image {url!r:.80} is not a data URL, as in data:image/png;base64,iVBOR…")
    return load_image(url)


def is_data_url(value: object) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def without_base64(text: str) -> str:
    """The text with the data of its data URLs left out, for a log or an error message."""
    return re.sub(r"(;base64,)[\w+/=\\-]+", r"\1…", text)


def is_pil(value: object) -> bool:
    module = sys.modules.get("PIL.Image")  # nobody has such an object before the module is imported
    return isinstance(value, getattr(module, "Image", ()))


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def source_of(part: Mapping[str, Any]) -> Any:
    """What an image part holds, in the layout of OpenAI or of `transformers`. None for a placeholder."""
    source = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def is_link(part: Mapping[str, Any]) -> bool:
    """Whether an image part holds a URL that only an endpoint could read: an address, or a vector image."""
    return isinstance(source := source_of(part), str) and bool(re.match(r"(?i)\w+://|data:image/svg", source))


def url_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image.url}}


def _identified(source: Any) -> tuple[bytes, _Identity]:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes | bytearray):
        data, name = bytes(source), "An image"
    elif is_data_url(source):
        data, name = _data_in(source), "The image in a data URL"
    elif isinstance(source, str | os.PathLike):
        data, name = _read(source), f"The image {source}"
    else:
        raise InvalidImage(f"An image is a path, a PIL image or a data URL, not {source!r:.60}.")
    if len(data) > MAX_FILE_BYTES:
        raise InvalidImage(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Scale it down.")
    if (identity := _identities.get(key := hashlib.sha256(data).digest())) is None:
        pixels, format_name = _decoded(data, name)
        _identities.put(key, identity := _Identity(_digest(pixels), pixels.size, format_name))
    return data, identity


def _read(path: str | os.PathLike[str]) -> bytes:
    if "://" in str(path)[:16]:
        raise InvalidImage(f"The image {path!s:.200} is a URL, which strop does not fetch. Download it first.")
    try:
        if (file := user_path(str(path))).exists() and not file.is_file():  # a pipe would block
            raise InvalidImage(f"The image {path} is not a file.")
        with file.open("rb") as opened:
            return opened.read(min(file.stat().st_size, MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        raise InvalidImage(f"The image {path!s:.200} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _data_in(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise InvalidImage(f"The data URL {url:.40}… does not hold valid base64.") from None


def _data_url(data: bytes, format_name: str) -> str:
    return f"data:image/{format_name.lower()};base64,{base64.b64encode(data).decode()}"


def _decoded(data: bytes, name: str = "An image") -> tuple["PilImage", str]:
    """The pixels, and the file's format."""
    import PIL.Image

    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of a size above our own limit
            opened = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise InvalidImage(f"{name} has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from None
    except Exception:  # a decoder can fail in any way
        raise InvalidImage(f"{name} is damaged, or is in none of these formats: {', '.join(FORMATS)}.") from None
    return _upright_rgb(opened, name), "JPEG" if opened.format == "MPO" else str(opened.format)


def _upright_rgb(image: "PilImage", name: str = "An image") -> "PilImage":
    """The image as a viewer shows it: turned as its EXIF data says, with white behind what is transparent."""
    import PIL.Image
    import PIL.ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InvalidImage(f"{name} has {image.width:,} × {image.height:,} pixels, and may have 1 to {MAX_PIXELS:,}.")
    try:
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # `convert` would clip these values at 255
            image = image.convert("I").point(lambda value: value / 256)
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except Exception as error:  # Pillow decodes only now
        raise InvalidImage(f"{name} is damaged: {error}.") from None
    image.info = {}
    return image


def _digest(pixels: "PilImage") -> str:
    return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()[:32]


def _as_png(pixels: "PilImage") -> Image:
    if (image := _converted.get(digest := _digest(pixels))) is None:
        pixels.save(file := io.BytesIO(), "PNG", compress_level=1)
        _identities.put(hashlib.sha256(file.getvalue()).digest(), _Identity(digest, pixels.size, "PNG"))
        _converted.put(digest, image := Image(digest, pixels.size, _data_url(file.getvalue(), "PNG")))
    return image
