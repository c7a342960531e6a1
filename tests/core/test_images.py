import base64
import io
import os

import numpy as np
import PIL.Image
import pytest

import strop
from strop.core.errors import InvalidImage
from strop.core.images import digest_of, image_from_url, load_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
PICTURE = PIL.Image.fromarray(PIXELS)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def task_with(image, **fields):
    return strop.Task([{"role": "user", "content": [{"type": "image", "image": image}]}], **fields)


def test_a_task_has_one_id_for_an_image_in_any_form_and_another_for_other_pixels(tmp_path):
    (file := tmp_path / "a.bmp").write_bytes(saved(PICTURE, "BMP"))
    url = "data:image/png;base64," + base64.b64encode(saved(PICTURE)).decode()
    forms = [PICTURE, file, str(file), url, saved(PICTURE, "TIFF"), {"bytes": saved(PICTURE), "path": "gone.png"}]
    tasks = [*map(task_with, forms)]
    tasks.append(strop.Task([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]))
    assert len({task.id for task in tasks}) == 1
    assert all(np.array_equal(task.messages[0].images[0], PIXELS) for task in tasks)

    changed = PIXELS.copy()
    changed[5, 8, 2] ^= 1
    others = [PIL.Image.fromarray(changed), PIL.Image.fromarray(PIXELS.reshape(9, 6, 3))]
    assert len({task.id for task in (tasks[0], *map(task_with, others))}) == 3
    assert len({strop.Task("Look.", info={"image": image}).id for image in others}) == 2


def test_an_image_is_read_as_a_viewer_shows_it():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    turned = PIL.Image.fromarray(np.rot90(PIXELS))
    assert digest_of(saved(turned, exif=exif)) == digest_of(PICTURE)
    assert load_image(saved(PIL.Image.new("RGBA", (2, 2)))).pixels().getpixel((0, 0)) == (255, 255, 255)
    grey = PIL.Image.fromarray(np.full((2, 2), 0x8000, dtype=np.uint16))
    assert load_image(saved(grey)).pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "is damaged"),
        (b"<svg/>", "none of these formats"),
        (saved(PICTURE.resize((300, 300)), "JPEG")[:2000], "is damaged"),
        (saved(PIL.Image.new("1", (9000, 9000))), "9,000 × 9,000 pixels"),
    ],
    ids=["missing", "empty", "vector", "cut off", "huge"],
)
def test_a_bad_image_is_named_with_its_task(tmp_path, content, words):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(strop.UsageError, match=rf"train.csv, row 3: The image .*a.png .*{words}"):
        task_with(tmp_path / "a.png", source="train.csv, row 3")


@pytest.mark.parametrize("url", ["https://example.com/a.png", "file:///a.png", "data:image/svg+xml;base64,PHN2Zy8+"])
def test_a_url_for_an_endpoint_is_left_as_it_is(url):
    prompt = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert strop.Task(prompt).messages == prompt


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(InvalidImage, match="not a file"):
        load_image(tmp_path / "a.png")


def test_what_a_client_sends_is_never_read_as_a_path(tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(PICTURE))
    for url in (str(file), file.as_uri(), {"path": str(file)}):
        with pytest.raises(InvalidImage, match="not a data URL"):
            image_from_url(url)
