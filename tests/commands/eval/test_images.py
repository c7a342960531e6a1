import base64
import io
import json
import shutil

import pytest
from PIL import Image

import strop
from strop.commands.compare import compare
from strop.commands.eval.directory import move_evaluation_aside
from strop.core.images import digest_of, load_image, url_part
from strop.core.message import image_parts
from tests.commands.eval.test_evaluate import against
from tests.inference.stub_server import completion, failure, serving
from tests.runs import outcome, small_run, traces
from tests.tiny_vision import asking

PICTURES = [Image.new("RGB", (16, 16), (red, 0, 0)) for red in range(3)]
ZOOM = {"id": "c", "function": {"name": "zoom", "arguments": "{}"}}


def names_the_red(trace):
    return trace.reply == str([image for each in trace.messages for image in each.images][-1].getpixel((0, 0))[0])


def reds(pictures=PICTURES, opening=(), rewards=(names_the_red,), **options):
    tasks = [strop.Task([*opening, asking("How red?", picture)]) for picture in pictures]
    return strop.Env(tasks, eval_tasks=tasks, rewards=rewards, name="reds", **options)


def looks(body):
    data = base64.b64decode(image_parts(body["messages"])[-1]["image_url"]["url"].partition(",")[2])
    return completion(str(Image.open(io.BytesIO(data)).getpixel((0, 0))[0]))


def stored(run):
    return {file.stem for file in run.glob("images/*")}


def test_an_evaluation_resumes_moves_and_is_rescored_with_its_images(tmp_path):
    PICTURES[0].save(file := tmp_path / "photo.png")
    out, again = tmp_path / "out", {"output_dir": str(tmp_path / "again"), "env": [reds(PICTURES[:1])]}
    with serving(looks) as server:
        for count in (2, 3):
            config = against(server, tmp_path, reds([file, *PICTURES[1:]]), eval={"tasks": count})
            assert strop.evaluate(config)["reds"]["reward"] == 1
    assert len(server.requests) == 3 and stored(out) == set(map(digest_of, PICTURES))
    assert not any(word in (out / "traces/eval.jsonl").read_text() for word in ("base64", "photo"))

    shutil.copy(file, users := out / "images" / f"{'0' * 32}.png")
    move_evaluation_aside(out, "rl")
    (moved,) = out.glob("evals/*")
    assert list(out.glob("images/*")) == [users]
    assert strop.evaluate(again | {"eval": {"traces": str(moved)}})["reds"]["reward"] == 1
    assert stored(tmp_path / "again") == stored(moved) == set(map(digest_of, PICTURES))

    shutil.rmtree(moved / "images")
    with pytest.raises(strop.UsageError, match=r"eval.jsonl, line 1: the trace's image \w+ is missing from"):
        strop.evaluate(again | {"eval": {"traces": str(moved)}})


def test_a_rollout_that_was_saved_with_a_data_url_is_kept(tmp_path):
    with serving(looks) as server:
        strop.evaluate(config := against(server, tmp_path, reds(PICTURES[:1])))
        (record,) = traces(tmp_path / "out", "eval.jsonl")
        for message in (record["task"]["prompt"][0], record["nodes"][0]["message"]):
            message["content"][1] = url_part(load_image(PICTURES[0]))
        (tmp_path / "out/traces/eval.jsonl").write_text(json.dumps(record | {"format": 1, "task_id": "old"}) + "\n")
        assert strop.evaluate(config)["reds"]["reward"] == 1
    assert len(server.requests) == 1


def test_tasks_with_the_same_text_are_compared_by_their_images(tmp_path, capsys):
    for name, reply in (("a", lambda body: completion("1")), ("b", looks)):
        with serving(reply) as server:
            strop.evaluate(against(server, tmp_path / name, reds(opening=[{"role": "system", "content": name}])))
    compare(str(tmp_path / "a/out"), str(tmp_path / "b/out"), as_json=True)
    found = json.loads(capsys.readouterr().out)["reds"]
    assert (found["tasks"], found["difference"]) == (3, pytest.approx(2 / 3))


def test_a_link_is_passed_on_and_an_echoed_request_is_not_printed(tmp_path, capsys):
    link = {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}}
    tasks = [strop.Task([{"role": "user", "content": [link]}]), strop.Task([asking(PICTURES[0])])]
    with serving(lambda body: failure(400, str(body)) if "base64" in str(body) else completion("0")) as server:
        assert strop.evaluate(against(server, tmp_path, strop.Env(tasks, rewards=[lambda trace: 1])))["env"]["errors"]
    assert [link] in [body["messages"][0]["content"] for body in server.requests]
    printed, saved = capsys.readouterr().err, (tmp_path / "out/traces/eval.jsonl").read_text()
    assert "answered 400" in printed and "iVBOR" not in printed + saved


@pytest.mark.parametrize(
    ("refused", "ending"), [((), ["tool"]), (("tool",), ["tool", "user"]), (("tool", "user"), ["tool"])]
)
def test_a_tools_image_reaches_an_endpoint_in_a_form_that_it_accepts(tmp_path, capsys, refused, ending):
    def zoom():
        return ["Closer:", PICTURES[2]]

    def reply(body):
        if image_parts(message for message in body["messages"] if message["role"] in refused):
            return failure(400, "Image URLs are not allowed here.")
        if len(body["messages"]) == 1:
            return completion(None, tool_calls=[ZOOM])
        return looks(body) if image_parts(body["messages"]) else completion(body["messages"][-1]["content"])

    env = strop.Env([strop.Task(f"Zoom {n}") for n in range(4)], tools=[zoom], rewards=[names_the_red])
    with serving(reply) as server:
        strop.evaluate(against(server, tmp_path, env))
    is_blind = "user" in refused
    replies = [record["nodes"][-1]["message"]["content"] for record in traces(tmp_path / "out", "eval.jsonl")]
    assert replies == ["Closer:\n[image]" if is_blind else "2"] * 4
    assert [message["role"] for message in server.requests[-1]["messages"][2:]] == ending
    assert capsys.readouterr().err.count('replaced by "[image]"') == is_blind


@pytest.mark.integration
def test_a_local_model_is_evaluated_with_its_processor_kwargs_and_a_worker_sees_the_images(tiny_vision, tmp_path):
    red = strop.Reward(lambda trace: trace.messages[0].images[0].getpixel((0, 0))[0], timeout_seconds=60)
    config = {"model": str(tiny_vision()), "output_dir": str(tmp_path), "env": [reds(rewards=[red])]}
    config |= {"device": "cpu", "rollout": {"max_tokens": 2}}
    assert strop.evaluate(config)["reds"]["reward"] == 1
    assert "processor_kwargs" not in (tmp_path / "origin.json").read_text()  # as release 0.1.0 wrote it
    with pytest.raises(strop.UsageError, match=r"processor_kwargs.do_image_splitting: unset -> False"):
        strop.evaluate(config | {"processor_kwargs": {"do_image_splitting": False}})


@pytest.mark.integration
def test_a_resumed_run_stores_what_an_unbroken_one_does(tiny_vision, tmp_path):
    def run(name, steps):
        env = reds(rewards=[lambda trace: len(trace.reply)])
        changes = {"env": [env], "steps": steps, "processor_kwargs": {"do_image_splitting": False}}
        strop.rl(small_run(tmp_path, tiny_vision(), output_dir=str(tmp_path / name), **changes))

    run("whole", 4), run("resumed", 2), run("resumed", 4)
    assert outcome(tmp_path / "whole")[1:] == outcome(tmp_path / "resumed")[1:]
    assert stored(tmp_path / "whole") == stored(tmp_path / "resumed") == set(map(digest_of, PICTURES))
