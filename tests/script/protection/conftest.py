import http.server
import os
import threading

import pytest
from protecting import fill

from stepbench.base import landlock


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, with the caches beside it."""
    for name in ("HF_HOME", "TORCH_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture(params=["auto", "preload"])
def guard(request, monkeypatch):
    if request.param == "auto" and not landlock.is_available():
        pytest.skip("needs Landlock")
    monkeypatch.setenv("STEPBENCH_GUARD", request.param)


class _Handler(http.server.BaseHTTPRequestHandler):
    """Serves one file, `weights.txt`, from every repository, and notes each request."""

    def respond(self):
        self.server.requests.append((self.command, self.path))
        is_file = self.path.endswith("/weights.txt")
        self.send_response(200 if is_file else 404)
        for name, value in (
            ("ETag", "ab" * 20),
            ("X-Repo-Commit", "cd" * 20),
            ("Content-Length", 4 * is_file),
        ):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"1234" if is_file and self.command == "GET" else b"")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = respond

    def log_message(self, *_):
        """Stay quiet."""


@pytest.fixture
def server(project, monkeypatch):
    """A local server that stands in for the Hub and for the trackers' servers."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as local:
        local.requests, local.url = [], f"http://127.0.0.1:{local.server_port}"
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL", "TRACKER_URL"):
            monkeypatch.setenv(name, local.url)
        for name, value in (("HF_HUB_DISABLE_TELEMETRY", "1"), ("WANDB_ERROR_REPORTING", "false")):
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=local.serve_forever, args=[0.05], daemon=True).start()
        yield local
        local.shutdown()


TRACKERS = ["aim", "clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio"]
CONTACTS_ITS_SERVER = """
import os, urllib.request
urllib.request.urlopen(os.environ["TRACKER_URL"] + "/weights.txt")
"""


@pytest.fixture
def trackers(project, server, monkeypatch):
    """Installed packages with the trackers' names, which contact the server as soon as they are imported."""
    site = project.with_name("site")
    for name in TRACKERS:
        metadata = f"Name: {name}\nVersion: 3.50.0\n"
        fill(
            site, {f"{name}/__init__.py": CONTACTS_ITS_SERVER, f"{name}-3.50.0.dist-info/METADATA": metadata}
        )
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
