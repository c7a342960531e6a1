import csv
import io
import json
import os
import socket
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from strop.core.errors import UsageError
from strop.core.images import digest_of
from strop.viewer.app import create_app, serve
from strop.viewer.runs import Runs
from tests.tiny_vision import noise
from tests.viewer.made import append, line, make_run, run_with_images


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("strop.viewer.app.PAGE_WAIT_SECONDS", 120)
    return folder


def viewer(*folders):
    return TestClient(create_app(Runs([str(folder) for folder in folders])), base_url="http://127.0.0.1")


def get(client, route, **values):
    response = client.get(f"/api/{route}", params={"run": "run", **values})
    assert response.status_code == 200, response.text
    return response.json()


def replies(client, **filters):
    return [row["reply"] for row in get(client, "rollouts", **filters)["rows"]]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "cdeab"),
        ({"step_max": 1}, "ab"),
        ({"step_min": 2, "split": "train"}, "cd"),
        ({"env": "words"}, "b"),
        ({"reward_min": 0.5}, "ceb"),
        ({"reward_max": 0}, "a"),
        ({"status": "failed"}, "d"),
        ({"error": "timeout"}, "d"),
        ({"status": "truncated"}, "c"),
        ({"text": "STRASSE"}, "a"),
        ({"text": "%"}, "b"),
        ({"text": "' OR 1 --"}, ""),
        ({"text": "went wrong"}, "d"),
        ({"text": " die\n straße\u00a0a "}, "a"),
        ({"until": "2.0.1"}, "cab"),
        ({"reward_min": "-"}, "cdeab"),
        ({"sort": "reward", "order": "asc"}, "acebd"),
        ({"offset": 1, "limit": 2}, "de"),
    ],
)
def test_filters(tmp_path, filters, expected):
    files = {
        "train-000001": [line("a", prompt="Die Straße", reward=-1), line("b", prompt="5%", env="words", reward=1)],
        "train-000002": [line("c", 2, truncated=True), line("d", 2, error="timeout")],
        "eval-000002": [line("e", 2, split="eval")],
    }
    assert replies(viewer(make_run(tmp_path / "run", files)), **filters) == list(expected)


@pytest.mark.parametrize(
    "filters", [{"sort": "1; DROP"}, {"step_min": 10**30}, {"reward_min": "nan"}, {"limit": 0}, {"reward_max": "0,433"}]
)
def test_a_wrong_filter_is_named(tmp_path, filters):
    response = viewer(make_run(tmp_path / "run")).get("/api/rollouts", params={"run": "run", **filters})
    assert response.status_code == 400
    assert response.json()["detail"].startswith(*filters)


@pytest.mark.parametrize(
    ("reward", "typed"),
    [(13 / 30, "0.433"), (-0.0625, "−0.063"), (1234.5, "1,235"), (4.56e-5, "4.6e−5"), (0.0, "0.000")],
)
def test_a_reward_is_found_as_the_page_writes_it(tmp_path, reward, typed):
    lines = [line("a", reward=reward), line("above", reward=reward + 1.1), line("below", reward=reward - 0.0012)]
    assert replies(viewer(make_run(tmp_path / "run", {"eval": lines})), reward_min=typed, reward_max=typed) == ["a"]


def test_a_long_preview_is_found_as_it_is_shown(tmp_path):
    client = viewer(make_run(tmp_path / "run", {"eval": [line("one\n\n\ttwo " * 99), line("other")]}))
    preview = replies(client)[0]
    assert replies(client, text=preview) == [preview]


def test_a_half_written_line_appears_once_it_is_whole(tmp_path):
    run = make_run(tmp_path / "run", {"eval": [line("a")]}, [{"step": 1, "reward": 0.5}])
    client, text = viewer(run), line("b")
    append(run / "metrics.jsonl", '{"step": 2, "reward": 0.7')
    for part in (text[:40], text[40:-1]):
        append(run / "traces/eval.jsonl", part)
        found = get(client, "rollouts")
        assert (found["total"], found["unreadable"]) == (1, 0)
    assert get(client, "run")["curves"] == {"reward": [[1, 0.5]]}
    append(run / "traces/eval.jsonl", "\n")
    append(run / "metrics.jsonl", "5}\n")
    assert replies(client) == ["a", "b"]
    assert get(client, "run")["curves"] == {"reward": [[1, 0.5], [2, 0.75]]}


@pytest.mark.parametrize("restarted", [False, True])
def test_files_that_a_resume_rewrites_or_removes_are_indexed_anew(tmp_path, restarted):
    run = make_run(tmp_path / "run", {f"train-{step}": [line(f"old {step}", step)] for step in (1, 2, 3, 4)})
    client = viewer(run)
    assert len(replies(client)) == 4
    (run / "traces/train-4.jsonl").unlink()
    (run / "traces/train-3.jsonl").write_text(line("new 3", 3) + line("more", 3))  # the same inode, and longer
    (run / "draft").write_text(line("new 2", 2))  # the same size
    (run / "draft").replace(run / "traces/train-2.jsonl")
    assert client.get("/api/trace", params={"run": "run", "file": "traces/train-4.jsonl", "line": 1}).status_code == 404
    client = viewer(run) if restarted else client
    assert replies(client) == ["new 3", "more", "new 2", "old 1"]
    assert replies(client, text="old") == ["old 1"]


def test_a_link_to_a_trace_follows_its_line_when_the_file_is_rewritten(tmp_path):
    run = make_run(tmp_path / "run", {"eval": [line("a"), line("b")]})
    client = viewer(run)
    assert get(client, "trace", file="traces/eval.jsonl", line=2)["reply"] == "b"
    (run / "traces/eval.jsonl").write_text(line("a longer one") + line("c"))
    assert get(client, "trace", file="traces/eval.jsonl", line=2)["reply"] == "c"


def test_a_link_with_a_checksum_opens_its_own_rollout_or_none(tmp_path):
    run = make_run(tmp_path / "run", {"eval": [line("a"), line("b", reward=0), line("b", reward=1)]})
    client = viewer(run)
    links = [{key: row[key] for key in ("file", "line", "checksum")} for row in get(client, "rollouts")["rows"]]
    assert get(client, "trace", **links[2])["reward"] == 1
    (run / "traces/eval.jsonl").write_text(line("sampled again") + line("c") + line("a"))
    assert get(client, "trace", **links[0])["reply"] == "a"
    assert client.get("/api/trace", params={"run": "run", **links[1]}).status_code == 404


def test_an_index_is_built_in_parts_and_kept_outside_the_run(tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", {"eval": [line(str(number)) for number in range(10)]})
    before = sorted(run.rglob("*"))
    monkeypatch.setattr("strop.viewer.index.BYTES_PER_COMMIT", 3 * len(line()))
    assert replies(viewer(run)) == list("0123456789")
    monkeypatch.setattr("strop.viewer.index.parse_object", lambda text: {})  # so it cannot be built again
    assert replies(viewer(run)) == list("0123456789")
    assert sorted(run.rglob("*")) == before


def test_it_works_without_a_cache_folder_and_with_a_damaged_index(tmp_path, cache, monkeypatch):
    run = make_run(tmp_path / "run", {"eval": [line("a")]})
    replies(viewer(run))
    (index,) = cache.rglob("*.sqlite")
    index.write_bytes(b"damaged" * 1000)
    response = viewer(run).get("/api/rollouts?run=run")
    assert response.status_code == 503
    assert str(index) in response.json()["detail"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(run / "run.json"))
    assert replies(viewer(run)) == ["a"]


def test_lines_that_are_not_traces_are_counted_and_skipped(tmp_path):
    record = json.loads(line())
    looped = [record["nodes"][0] | {"parent": 1}, record["nodes"][1]]
    changes = [{"format": 99}, {"step": 10**30}, {"reward": "high"}, {"nodes": looped}, {"env": None}]
    bad = ["junk\n", "[]\n", "[" * 10**5 + "\n", *(json.dumps(record | change) + "\n" for change in changes)]
    good = [line("half \ud83d"), line("nul \0 after", reward=float("nan"))]
    client = viewer(make_run(tmp_path / "run", {"eval": bad + good}, [{"step": 1, "loss": float("nan")}, [], {}]))
    found = get(client, "rollouts")
    assert (found["total"], found["unreadable"]) == (2, len(bad))
    assert get(client, "rollouts", text="after")["rows"][0]["reward"] is None
    assert get(client, "trace", file="traces/eval.jsonl", line=len(bad) + 1)["nodes"][1]["content"] == "half \ud83d"
    assert get(client, "run")["curves"] == {}


def test_csv_holds_every_match_whole_and_no_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \n=1", 'a,"b"\n=c', "é" * 70_000]
    run = make_run(tmp_path / "run", {"eval": [*(line(text, advantage=-0.5) for text in texts), line("other", 2)]})
    response = viewer(run).get("/api/rollouts.csv", params={"run": "run", "step_max": 1, "limit": 1})
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))
    assert [row["reply"] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert {row["advantage"] for row in rows} == {"-0.5"}


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_tokens_decode_to_the_reply_exactly(tmp_path, kind):
    if kind == "bytes":
        text, expected = "a é😀b", ["a", " ", "é", "😀", "b"]
        tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        text, expected = "one two", ["one", " two"]
        tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "x": 5, "y": 6}))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    ids = tokenizer.encode(text).ids
    run = make_run(tmp_path / "run", {"eval": [line(text, ids=ids)]})
    (run / "tokenizer").mkdir()
    tokenizer.save(str(run / "tokenizer/tokenizer.json"))
    pieces = get(viewer(run), "trace", file="traces/eval.jsonl", line=1)["nodes"][1]["pieces"]
    assert [piece["text"] for piece in pieces] == expected
    assert [value for piece in pieces for value in piece["logprobs"]] == [-1.0 - index for index in range(len(ids))]


def test_an_endpoints_trace_has_no_tokens_and_trained_comes_from_the_record(tmp_path):
    lines = [line(ids=[-1, -1]), line(advantage=0.5), line(trained=True), line(advantage=0.5, trained=False)]
    client = viewer(make_run(tmp_path / "run", {"eval": lines}))
    traces = [get(client, "trace", file="traces/eval.jsonl", line=number) for number in (1, 2, 3, 4)]
    assert traces[0]["nodes"][1]["pieces"] == []
    assert [trace["trained"] for trace in traces] == [False, True, True, False]


def test_nothing_outside_the_runs_is_read(tmp_path):
    other = make_run(tmp_path / "other", {"eval": [line("private")]}, [{"step": 1, "private": 1}])
    (other / "config.toml").write_text('model = "private"')
    run = make_run(tmp_path / "given/run", {"train-1": [line("mine")]})
    (run / "metrics.jsonl").unlink()
    for name in ("traces/eval.jsonl", "metrics.jsonl", "config.toml"):
        (run / name).symlink_to(other / name)
    (run / "evals").symlink_to(tmp_path)
    (tmp_path / "given/linked").symlink_to(other)
    os.mkfifo(run / "traces/pipe.jsonl")
    client = viewer(tmp_path / "given")
    assert [found["name"] for found in get(client, "runs")] == ["run"]
    assert replies(client) == ["mine"]
    assert "private" not in json.dumps(get(client, "run"))
    for file in ("traces/eval.jsonl", "\0", "../../other/traces/eval.jsonl", str(other / "traces/eval.jsonl")):
        assert client.get("/api/trace", params={"run": "run", "file": file, "line": 1}).status_code == 404
    assert client.get("/api/run", params={"run": "../other"}).status_code == 404
    assert client.get("/%2e%2e/app.py").status_code == 404


def test_other_hosts_and_other_pages_are_refused(tmp_path):
    client = viewer(make_run(tmp_path / "run"))
    for host in ("localhost:9", "127.0.0.1", "[::1]:8860"):
        response = client.get("/", headers={"Host": host})
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["content-security-policy"]
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:8860", ""):
        assert client.get("/", headers={"Host": host}).status_code == 403
    assert client.get("/api/runs", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_runs_are_told_apart_and_new_ones_are_found(tmp_path):
    first, second = make_run(tmp_path / "a/run"), make_run(tmp_path / "b/run")
    (tmp_path / "latest").symlink_to(first)
    client = viewer(first, second, tmp_path / "latest")
    make_run(second / "evals/base", command="eval")
    found = [(run["name"], run["command"]) for run in get(client, "runs")]
    assert found == [("a/run", "rl"), ("b/run", "rl"), ("b/run/evals/base", "eval")]


def test_what_cannot_be_viewed_is_explained(tmp_path):
    for folder, cause in ((tmp_path / "typo", "not a folder"), (tmp_path, "holds no run"), ("s3://b/r", "local")):
        with pytest.raises(UsageError, match=cause):
            viewer(folder)
    run = make_run(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="is in use"):
        serve([str(run)], taken.getsockname()[1])
    (run / "run.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="newer strop"):
        viewer(run)


def test_the_viewer_does_not_import_torch():
    code = "import sys, strop.viewer.app; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reasoning_kept_apart_from_the_content_is_shown_and_searched(tmp_path):
    record = json.loads(line("a"))
    record["nodes"][1]["message"]["reasoning_content"] = "Carry the one."
    client = viewer(make_run(tmp_path / "run", {"eval": [json.dumps(record) + "\n", line("b")]}))
    assert replies(client, text="carry") == ["a"]
    assert get(client, "trace", file="traces/eval.jsonl", line=1)["nodes"][1]["reasoning"] == "Carry the one."


def test_images_are_served_by_digest_and_nothing_else_is(tmp_path):
    images = [noise(seed) for seed in range(3)]
    run = run_with_images(tmp_path / "run", images)
    client, (first, second, _) = viewer(run), map(digest_of, images)
    nodes = get(client, "trace", file="traces/train-1.jsonl", line=get(client, "rollouts")["rows"][0]["line"])["nodes"]
    assert nodes[0]["parts"] == [{"text": "Before"}, {"digest": first}, {"text": "After"}]
    assert replies(client, text="closer") == ["Blue"]

    def image(digest):
        return client.get("/api/image", params={"run": "run", "digest": digest})

    assert image(first).headers["content-type"] == "image/png"
    assert Image.open(io.BytesIO(image(first).content)).tobytes() == images[0].tobytes()
    (run / f"images/{'a' * 32}.svg").write_text("<svg/>")
    images[0].save(run / "other.png")
    (link := run / f"images/{second}.png").rename(tmp_path / "outside.png")
    link.symlink_to(tmp_path / "outside.png")
    assert {image(digest).status_code for digest in ("a" * 32, f"{'a' * 32}.svg", "../other", second)} == {404}


def test_an_image_that_only_an_endpoint_could_read_is_named(tmp_path):
    urls = ["https://example.com/a.png", "file:///gone.png", "data:image/svg+xml;base64,PHN2Zy8+"]
    record, parts = json.loads(line()), [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    record["task"]["prompt"] = [{"role": "user", "content": parts}]
    client = viewer(make_run(tmp_path / "run", {"train-1": [json.dumps(record) + "\n"]}))
    (row,) = get(client, "rollouts")["rows"]
    (asked,) = get(client, "trace", file=row["file"], line=row["line"])["asked"]
    names = [*urls[:2], "data:image/svg+xml;base64,…"]
    assert [part["text"] for part in asked["parts"]] == [f"[image: {name}]" for name in names]
