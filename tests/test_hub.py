"""Fetching models, from a stand-in for the hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import structlog.testing
from huggingface_hub import constants

from duplex import StageError
from stages.hub import ModelFiles

WEIGHTS = bytes(3_000_000)
REFUSALS = {
    "gated": (403, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "absent": (404, "EntryNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        refusal = next((REFUSALS[word] for word in REFUSALS if word in self.path), None)
        self.send_response(refusal[0] if refusal else 200)
        self.send_header("X-Error-Code", refusal[1] if refusal else "")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"weights"')
        self.send_header("Content-Length", str(0 if refusal else len(WEIGHTS)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(WEIGHTS)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_with_progress_and_then_needs_no_network(hub):
    files = ModelFiles("org/model")
    with structlog.testing.capture_logs() as logs:
        assert files.get("weights").read_bytes() == WEIGHTS
    assert logs[-1]["progress"] == "3 of 3 MB"
    assert files.find("absent") is None
    requests = hub.requests
    assert (files.get("weights").exists(), files.find("absent")) == (True, None)
    assert hub.requests == requests


@pytest.mark.parametrize(
    ("model", "file", "advice"),
    [
        ("org/gated", "weights", "is gated: accept its terms .* HF_TOKEN"),
        ("org/unknown", "weights", "neither a folder nor a model on the hub: check the name"),
        ("org/model", "absent", "has no absent"),
        ("./nowhere", "weights", "folder .* does not exist"),
        ("org/model", "weights", r"damaged \(Expecting value\): delete .*models--org--model to"),
    ],
)
def test_a_model_that_cannot_be_used_says_what_to_do(hub, model, file, advice):
    with pytest.raises(StageError, match=advice), ModelFiles(model).reading(file):
        raise ValueError("Expecting value")


def test_with_no_network_the_advice_is_a_folder(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StageError, match=r"cannot download weights .* a folder"):
        ModelFiles("org/model").get("weights")
