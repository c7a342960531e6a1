"""A run's `images/` folder, which holds each image of its traces once, in a file named by the image's digest."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from strop.core.errors import InvalidImage
from strop.core.images import WEB_FORMATS, Image, load_image
from strop.core.records import DIGEST, replace_digests
from strop.storage.files import write_bytes
from strop.storage.paths import Location, sizes

IMAGES = "images"


def image_names(digest: str) -> list[str]:
    """The names that an image's file may have. There are none for a text that is not a digest."""
    return [f"{digest}.{name.lower()}" for name in WEB_FORMATS if DIGEST.fullmatch(digest)]


class ImageStore:
    """Files are only ever added, so the folder may hold the user's files too."""

    def __init__(self, run: Location) -> None:
        self._folder = run / IMAGES

    @cached_property
    def _names(self) -> set[str]:
        return set(sizes(self._folder))

    def add(self, image: Image) -> None:
        if self._names.isdisjoint(image_names(image.digest)):
            name = f"{image.digest}.{re.split('[/;]', image.url[:32])[1]}"
            write_bytes(self._folder / name, image.data)
            self._names.add(name)


def with_images(record: Mapping[str, Any], run: Location) -> Mapping[str, Any]:
    """A parsed trace line with its images read from the run: data URLs in messages, and PIL images elsewhere.

    A missing or damaged image raises `InvalidImage`, whose message is meant to follow the file name and line number.
    """
    return replace_digests(record, lambda digest: _read(run / IMAGES, digest))


def _read(folder: Location, digest: str) -> Image:
    for file in (folder / name for name in image_names(digest)):
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                return load_image(file.read_bytes())
        except (OSError, InvalidImage):
            raise InvalidImage(f"the trace's image {file} is damaged or cannot be read. Restore that file.") from None
    raise InvalidImage(f"the trace's image {digest} is missing from {folder}. Keep a run's images/ beside its traces/.")


def images_named_in(run: Path, traces: Iterable[str]) -> list[str]:
    """The image files that these trace files use. All names are relative to the run."""
    digests: set[str] = set()
    for name in traces:
        with (run / name).open(errors="replace") as lines:
            digests.update(digest for line in lines for digest in re.findall(f'"digest": "({DIGEST.pattern})"', line))
    names = (f"{IMAGES}/{name}" for digest in sorted(digests) for name in image_names(digest))
    return [name for name in names if (run / name).exists()]
