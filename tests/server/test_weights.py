import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.server.served import served, wait_until
from tests.tiny import reference, reference_logprobs

PROMPT = [5, 6, 7]
LONG = {"prompt": PROMPT, "max_tokens": 600, "ignore_eos": True}


def reload(http, folder):
    return http.post("/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def assert_serves(http, model):
    body = {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    expected = reference_logprobs(model, PROMPT + choice["token_ids"])[2:].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen3-moe"])
def test_new_weights_are_served_and_bad_ones_change_nothing(tiny, tmp_path, architecture):
    old, new = reference(tiny(architecture)), reference(tiny(architecture))
    with torch.no_grad():
        for parameter in new.parameters():
            parameter.mul_(1.3)
    new.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    file, name = tmp_path / "model.safetensors", "model.norm.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    norm = tensors.pop(name)
    with served(tiny(architecture)) as http:
        for wrong in ({}, {name: norm[:3]}, {name: norm * torch.nan}):
            save_file(tensors | wrong, file)
            assert "old weights" in reload(http, tmp_path).json()["error"]["message"]
        file.write_bytes(file.read_bytes()[:-100])
        assert reload(http, tmp_path).status_code == reload(http, tmp_path / "absent").status_code == 400
        assert_serves(http, old)
        save_file(tensors | {name: norm}, file)
        assert reload(http, tmp_path).status_code == 200
        assert_serves(http, new)


@pytest.mark.parametrize(("mode", "finish"), [("keep", "length"), ("wait", "length"), ("abort", "abort")])
def test_a_pause_freezes_finishes_or_ends_a_reply_in_flight(tiny, mode, finish):
    with served(tiny()) as http, ThreadPoolExecutor(1) as thread:
        reply = thread.submit(http.post, "/v1/completions", content=json.dumps(LONG))
        wait_until(http, num_requests_running=1)
        http.post("/pause", params={"mode": mode, "clear_cache": True}).raise_for_status()
        http.post("/update_weight_version", json={"new_version": "7"})
        assert http.get("/is_paused").json() == {"is_paused": True}
        http.post("/resume")
        (choice,) = reply.result().json()["choices"]
        assert http.get("/weight_info").json() == {"weight_version": "7"}
    assert choice["finish_reason"] == finish
    assert [span["version"] for span in choice["weight_versions"]] == ["default", "7"][: 1 + (mode == "keep")]
