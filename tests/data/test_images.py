"""Images in data files: each form gives the picture that was saved, in the place that the row gives it."""

import base64
import io
import json
import logging
from itertools import permutations

import datasets
import pytest

import strop
from strop.core.errors import UsageError
from strop.core.task import to_json
from strop.data.conversations import conversation_rows, conversations_of
from strop.envs.registry import load_env
from tests.tiny_vision import noise

PICTURES = [noise(seed, (8, 6)) for seed in range(3)]


def png(number):
    PICTURES[number].save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(number):
    return f"data:image/png;base64,{base64.b64encode(png(number)).decode()}"


def user(*content):
    return [{"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]}]


def shown(messages):
    """The texts, with each image as its number in `PICTURES`."""
    found = []
    for message in messages:
        images, content = iter(message.images), message["content"]
        for part in content if isinstance(content, list) else [{"text": content}]:
            found.append(part["text"] if "text" in part else PICTURES.index(next(images)))
    return found


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes rows to data/, which has the pictures in pics/. The current folder is its parent."""
    (tmp_path / "data" / "pics").mkdir(parents=True)
    for number in range(3):
        (tmp_path / "data" / "pics" / f"{number}.png").write_bytes(png(number))
    monkeypatch.chdir(tmp_path)

    def write(*rows, name="train.jsonl"):
        (tmp_path / "data" / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"data/{name}"

    return write


PLACEHOLDER = {"type": "image", "text": None}
TWO = ["pics/0.png", "pics/1.png"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "image": "pics/1.png"}, [1, "Q"]),
        ({"prompt": "Q", "Image Path": "pics\\1.png"}, [1, "Q"]),
        ({"prompt": "Q", "image": "data/pics/1.png"}, [1, "Q"]),
        ({"prompt": "Q", "images": TWO}, [0, 1, "Q"]),
        ({"prompt": "Q", "images": str(TWO)}, [0, 1, "Q"]),
        ({"prompt": "Q", "images": "; ".join(TWO)}, [0, 1, "Q"]),
        ({"prompt": "<image 2>?", "image_10": TWO[0], "image_2": TWO[1], "image_3": None}, [1, 0, "<image 2>?"]),
        ({"prompt": "Q", "image": url(2)}, [2, "Q"]),
        ({"prompt": "Q", "image": url(2).partition(",")[2]}, [2, "Q"]),
        ({"prompt": "Q", "image": "gone.png", "decoded_image": url(2), "image_url": "https://x.invalid/2"}, [2, "Q"]),
        ({"prompt": "<image>\nA <image> B", "images": TWO}, [0, "A ", 1, " B"]),
        ({"prompt": user("A", PLACEHOLDER, "B", PLACEHOLDER), "images": TWO}, ["A", 0, "B", 1]),
        ({"prompt": user(PLACEHOLDER | {"index": 1}, PLACEHOLDER | {"index": 0}), "images": TWO}, [1, 0]),
        ({"prompt": user({"type": "text", "text": "A", "image": None}, {"image": TWO[1]})}, ["A", 1]),
        ({"prompt": user("A", {"type": "image", "image": TWO[1]}), "images": [url(1)]}, ["A", 1]),
        ({"prompt": user({"type": "image_url", "image_url": {"url": url(0)}}, "A")}, [0, "A"]),
        ({"prompt": [{"role": "user", "content": "A", "images": [TWO[1]]}]}, [1, "A"]),
        ({"prompt": "Q", "system": "S", "context": "Here.", "image": TWO[0]}, ["S", 0, "Here.\n\nQ"]),
        ({"prompt": user(PLACEHOLDER, "Q"), "context": "Here.", "image": TWO[0]}, [0, "Here.\n\nQ"]),
        ({"prompt": "Is <image> a tag of SVG?"}, ["Is <image> a tag of SVG?"]),
        ({"prompt": "Q", "image": "python:3.11"}, ["Q"]),
        ({"prompt": "Q", "images": []}, ["Q"]),
    ],
)
def test_tasks_and_conversations_get_the_same_images_in_the_same_places(write, row, expected):
    path = write(row | {"completion": "R"})
    (task,) = strop.load_tasks(path)
    ((conversation,),) = map(conversations_of, conversation_rows(path))
    assert shown(task.messages) == shown(conversation.messages[:-1]) == expected
    assert "iVBOR" not in to_json(task.info)


def test_the_data_files_folder_comes_first_and_a_path_stays_a_path(write, tmp_path):
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics" / "0.png").write_bytes(png(2))
    (task,) = strop.load_tasks(write({"prompt": "Q", "image": TWO[0]}))
    assert task.prompt[0]["content"][0]["image"] == str(tmp_path / "data" / TWO[0])


@pytest.mark.parametrize(("saved", "written"), list(permutations(["caf\xe9.png", "cafe\u0301.png"])))
def test_a_file_is_found_whichever_way_its_accents_are_encoded(write, tmp_path, saved, written):
    (tmp_path / "data" / saved).write_bytes(png(1))
    assert shown(strop.load_tasks(write({"prompt": "Q", "image": written}))[0].messages) == [1, "Q"]


@pytest.mark.integration
@pytest.mark.parametrize("source", ["metadata.jsonl", "folder"])
def test_an_image_folder_is_read_with_its_metadata(write, offline_hub, source):
    path = write(*({"file_name": name, "question": "Q"} for name in TWO), name="metadata.jsonl")
    tasks = strop.load_tasks("data" if source == "folder" else path)
    assert [shown(task.messages) for task in tasks] == [[0, "Q"], [1, "Q"]]


@pytest.mark.parametrize("column", ["file_name", "photo"])
def test_images_in_another_column_are_not_shown_and_cause_a_warning(write, caplog, column):
    with caplog.at_level(logging.WARNING, "strop"):
        assert strop.load_tasks(write({"question": "Q", column: TWO[0]}))[0].prompt == "Q"
    assert f'not shown the images in the column "{column}"' in caplog.text


@pytest.mark.parametrize("form", ["memory", "stream", "parquet", "disk"])
def test_a_data_sets_images_are_never_encoded_again(tmp_path, offline_hub, form):
    cells = [[{"bytes": png(n), "path": "gone.png"} for n in numbers] for numbers in ((2, 0), ())]
    columns = {"prompt": [user("A", PLACEHOLDER, PLACEHOLDER), user("B")], "images": cells}
    given = data = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    if form == "stream":
        given = data.to_iterable_dataset()
    elif form != "memory":
        (data.to_parquet if form == "parquet" else data.save_to_disk)(given := str(tmp_path / form))
    with_images, without = strop.load_tasks(given)
    assert [part.get("image") for part in with_images.prompt[0]["content"]] == [None, png(2), png(0)]
    assert "PNG" not in to_json(with_images.info) and without.prompt == "B"
    assert data[0]["images"][0].size == (8, 6)  # the caller's data set still decodes


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "pics/9.png"}, r'no image file "pics/9.png" in \S+data or '),
        ({"image": "train.jsonl"}, "is damaged, or is in none of these formats"),
        ({"image": url(0)[:100] + "AA"}, "damaged"),
        ({"image": "https://x.invalid/a.png"}, "is a URL, which strop does not fetch"),
        ({"images": TWO * 33}, "66 images, and the limit is 64"),
        ({"prompt": "<image>Q", "images": TWO}, "1 image placeholder and 2 images"),
        ({"prompt": "<image>Q", "image": None}, "1 image placeholder and 0 images"),
        ({"prompt": [*user("A"), {"role": "assistant", "content": [PLACEHOLDER]}]}, "only with text"),
        ({"prompt": "<|im_start|>user\nQ<|im_end|>\n", "image": TWO[0]}, "has rendered"),
    ],
)
def test_a_bad_image_is_named_by_file_and_row_and_can_be_skipped(write, row, message):
    path = write({"prompt": "Good", "image": TWO[0]}, {"prompt": "Q"} | row)
    with pytest.raises(UsageError, match=rf"train.jsonl, row 2: .*{message}"):
        strop.load_tasks(path)
    assert [shown(task.messages) for task in strop.load_tasks(path, skip_invalid=True)] == [[0, "Good"]]


def test_the_split_tells_images_apart_by_their_pixels(write):
    rows = [{"question": "Q", "answer": "1", "image": image} for image in (*TWO, url(0), url(1))]
    env = load_env("math", {"path": write(*rows), "eval_count": 1, "instruction": "Go.", "system_prompt": "S"})
    sides = sorted([shown(task.messages) for task in side] for side in (env.tasks, env.eval_tasks))
    assert sides == [[["S", number, "Q\n\nGo."]] * 2 for number in (0, 1)]
    env = load_env("math", {"path": write(*rows[:2]), "eval_path": write(rows[2], name="test.jsonl")})
    assert [shown(task.messages)[0] for task in env.tasks] == [1]
