import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import onnx
import pytest
from support import normal, parse

_NETWORK = """g (float[N, 32] x) => (float[N, 16] logits) { h = MatMul(x, v)  logits = MatMul(h, w) }"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def publish():
    """Makes a folder with a model, whose two weights go into the files `data`, and with other files."""

    def publish(folder, model="onnx/model.onnx", files=(), data=(), seed=0):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in dict(files).items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        if model:
            (path := Path(folder, model)).parent.mkdir(parents=True, exist_ok=True)
            proto = parse(_NETWORK)
            for name, shape in ("v", (32, 32)), ("w", (32, 16)):
                proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape, seed=seed), name))
            for tensor, location in zip(proto.graph.initializer, data, strict=False):
                (path.parent / location).write_bytes(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, location)
                tensor.ClearField("raw_data")
            path.write_bytes(proto.SerializeToString())
        return Path(folder)

    return publish


class _Hub(BaseHTTPRequestHandler):
    """Serves the folder hub/REVISION/OWNER/REPO, as much like the hub as huggingface_hub needs."""

    def do_GET(self):
        if self.server.is_down:
            return self._answer(503)
        match [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]:
            case ["api", "models", owner, repo, "tree" | "revision" as request, revision]:
                name = None
            case [owner, repo, "resolve", revision, *parts]:
                name = "/".join(parts)
            case _:
                return self._answer(404)
        revision = self.server.commits.get(revision, revision)
        folder = self.server.root / revision / owner / repo
        if not (self.server.root / "main" / owner / repo).is_dir():
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if not folder.is_dir():
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name is None and request == "revision":
            return self._answer(200, body=json.dumps({"id": f"{owner}/{repo}"}).encode())
        if name is None:
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            tree = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in names]
            return self._answer(200, body=json.dumps(tree).encode())
        if repo == "gated":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        commit, body = hashlib.sha1(revision.encode()).hexdigest(), (folder / name).read_bytes()
        self.server.commits[commit] = revision
        self.server.sent += [name] * (self.command == "GET")
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine, with an empty cache. `sent` lists the files that were downloaded."""
    constants, client = (pytest.importorskip(f"huggingface_hub.{name}") for name in ("constants", "hf_api"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.root, server.commits, server.sent, server.is_down = tmp_path / "hub", {}, [], False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    # Older versions keep a copy of it here.
    monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(client.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
