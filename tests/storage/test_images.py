import json

import pytest
from PIL import Image

from strop.core.errors import InvalidImage
from strop.core.images import digest_of
from strop.core.message import with_data_urls
from strop.core.records import checked_trace, trace_line
from strop.core.task import Task
from strop.core.trace import Trace, node_of
from strop.storage.images import ImageStore, with_images
from strop.storage.paths import located, sizes

RED, GREEN, BLUE, GREY = (Image.new("RGB", (8, 4), name) for name in ("red", "green", "blue", "grey"))


def showing(image):
    return {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image", "image": image}]}


@pytest.mark.parametrize("remote", [False, True])
def test_each_image_is_stored_once_and_a_line_has_only_digests(tmp_path, remote):
    run = located(f"memory://bucket/{tmp_path.name}") if remote else tmp_path
    RED.save(photo := tmp_path / "photo.jpg")
    task = Task([showing(photo)], info={"mask": GREEN})
    nodes = [node_of(None, task.messages[0]), node_of(0, with_data_urls(showing(BLUE)))]
    trace = Trace(task, nodes, info={"frames": [GREY, BLUE], (1, 2): "a key that JSON lacks"})

    line = trace_line(trace, store=ImageStore(run).add)

    assert "base64" not in line and "photo" not in line and line.startswith('{"format": 3, ')
    names = {f"{digest_of(photo)}.jpeg", *(f"{digest_of(image)}.png" for image in (GREEN, BLUE, GREY))}
    assert sizes(run / "images").keys() == names
    assert (run / "images" / f"{digest_of(photo)}.jpeg").read_bytes() == photo.read_bytes()
    again = checked_trace(with_images(json.loads(line), run))
    assert again.messages == trace.messages and again.task.id == task.id
    assert [image.tobytes() for image in again.info["frames"]] == [GREY.tobytes(), BLUE.tobytes()]
    assert trace_line(again) == line


def test_a_missing_or_damaged_image_is_named(tmp_path):
    record = json.loads(trace_line(Trace(Task([showing(RED)])), store=ImageStore(tmp_path).add))
    (file := tmp_path / "images" / f"{digest_of(RED)}.png").write_text("not an image")
    with pytest.raises(InvalidImage, match=f"{file} is damaged"):
        with_images(record, tmp_path)
    file.unlink()
    with pytest.raises(InvalidImage, match=f"{file.stem} is missing from {file.parent}"):
        with_images(record, tmp_path)


def test_a_link_stays_a_link_and_a_path_is_no_digest(tmp_path):
    link = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]}
    RED.save(tmp_path / "private.png")
    trace = Trace(Task([link]), info={"from the model": {"type": "image", "digest": "../private"}})
    record = json.loads(trace_line(trace, store=ImageStore(tmp_path).add))
    assert record["format"] == 1 and record["task"]["prompt"] == [link] and not (tmp_path / "images").exists()
    assert with_images(record, tmp_path) == record
