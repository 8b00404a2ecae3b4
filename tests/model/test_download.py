"""Fetching a model with the real hub client, from a small stand-in for the hub on loopback."""

import json
import re
import socket
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load, save

from tailrace import InputError
from tailrace.model.classifier import fetch_classifier
from tailrace.model.files import fetch_model, load_tokenizer
from tests import tiny
from tests.data.test_hub import Hub, digest

COMMIT = "a" * 40
WANTED = ["LICENSE", "Notice", "USE_POLICY.md", "merges.txt", "tokenizer.model", "tokenizer.model.v3"]
WANTED += ["additional_chat_templates/tool_use.jinja"]
UNWANTED = ["pytorch_model.bin", "consolidated.safetensors", "q4.gguf", "onnx/config.json", "old/model.safetensors"]
UNWANTED += ["adapter/adapter_config.json", "assets/notes.txt"]


class ModelHub(Hub):
    def do_GET(self):
        route = r"(?:/api/models)?/acme/tiny/(revision|tree|resolve)/\w+/?(.*)"
        kind, name = re.fullmatch(route, unquote(urlsplit(self.path).path)).groups()
        files = self.server.files
        if kind == "resolve":
            return self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]
        info = {"id": "acme/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET


@pytest.fixture
def served(tiny_model, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ModelHub)
    server.files = {file.name: file.read_bytes() for file in tiny_model("llama").iterdir()}
    server.files |= {name: name.encode() for name in WANTED + UNWANTED}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    changes = {
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "ENDPOINT": endpoint,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in changes.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve = socket.getaddrinfo

    def resolve_only_the_server(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_server)
    yield server.files
    server.shutdown()
    server.server_close()


def test_all_that_an_export_carries_over_is_downloaded_and_no_other_weights(served, monkeypatch):
    folder = fetch_model("acme/tiny")
    assert {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} == served.keys() - set(
        UNWANTED
    )
    assert load_tokenizer(folder).chat_template.keys() == {"default", "tool_use"}

    (folder / "LICENSE").unlink()  # as in a cache that transformers has filled
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model("acme/tiny") == folder


def test_a_model_that_is_not_accepted_costs_no_download_of_weights(served, tmp_path):
    def refuse(folder):
        assert load_tokenizer(folder).eos_token == "</s>"
        raise InputError("no tier")

    with pytest.raises(InputError, match=r"^no tier$"):
        fetch_model("acme/tiny", accept=refuse)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_every_file_that_the_index_lists_is_downloaded(served):
    served["model-1.safetensors"] = served.pop("model.safetensors")
    served["mtp.safetensors"] = save({"mtp.weight": torch.ones(1)})
    places = dict.fromkeys(load(served["model-1.safetensors"]), "model-1.safetensors") | {
        "mtp.weight": "mtp.safetensors"
    }
    served["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    assert {file.name for file in fetch_model("acme/tiny").glob("*.safetensors")} == set(places.values())


def test_a_reward_model_is_downloaded_in_the_same_way(served, tmp_path):
    tiny.save_classifier(source := tmp_path / "source")
    served |= {file.name: file.read_bytes() for file in source.iterdir()}
    assert not list(fetch_classifier("acme/tiny", weights=False).glob("*.safetensors"))
    assert [file.name for file in fetch_classifier("acme/tiny").glob("*.safetensors")] == ["model.safetensors"]
