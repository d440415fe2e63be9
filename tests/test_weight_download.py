"""Downloads from a mock of the Hugging Face Hub on loopback."""

import http.server
import threading
import time

import huggingface_hub
import huggingface_hub.constants
import pytest

from acnn_jax import UsageError
from acnn_jax.backbones.weights import find_weights

CONTENT = bytes(range(100))


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", "2" * 40)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.body)


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert huggingface_hub.hf_hub_url("owner/model", "file").startswith(endpoint)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The delay between retries.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # A session reads `no_proxy` when it is created.
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_interrupted_download_raises_usage_error_and_can_be_repeated(hub_server):
    hub_server.body = b""
    with pytest.raises(UsageError, match=r"(?s)weights owner/model failed.*run the command again"):
        find_weights("owner/model")
    hub_server.body = CONTENT
    assert find_weights("owner/model").read_bytes() == CONTENT
