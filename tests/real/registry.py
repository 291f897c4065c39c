"""An image registry on loopback that serves one folder as an image, and can hold a download back."""

import gzip
import hashlib
import io
import json
import secrets
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MEDIA = "application/vnd.docker"
MANIFEST = f"{MEDIA}.distribution.manifest.v2+json"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry:
    """`image` is new to every engine. Its layer is served only while `gate` is set."""

    def __init__(self, rootfs, env=()):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(rootfs, ".")
            tar.addfile(tarfile.TarInfo(secrets.token_hex(8)))
        self.layer = gzip.compress(archive.getvalue(), 1)
        layers = {"type": "layers", "diff_ids": [digest(archive.getvalue())]}
        config = json.dumps({"architecture": "amd64", "os": "linux", "config": {"Env": env}, "rootfs": layers}).encode()
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": {"mediaType": f"{MEDIA}.container.image.v1+json", "size": len(config), "digest": digest(config)},
            "layers": [
                {
                    "mediaType": f"{MEDIA}.image.rootfs.diff.tar.gzip",
                    "size": len(self.layer),
                    "digest": digest(self.layer),
                }
            ],
        }
        manifest = json.dumps(manifest).encode()
        self.contents = {"/v2/": b"{}", "/v2/busybox/manifests/1": manifest}
        self.contents[f"/v2/busybox/manifests/{digest(manifest)}"] = manifest
        self.contents |= {f"/v2/busybox/blobs/{digest(blob)}": blob for blob in (config, self.layer)}

        self.gate = threading.Event()
        self.layer_requests = 0
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.registry = self
        self.address = f"127.0.0.1:{self.server.server_port}"
        self.image = f"{self.address}/busybox:1"
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.gate.set()
        self.server.shutdown()
        self.server.server_close()


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        # Clients try TLS first. Its greeting has no line end, for which an HTTP server would wait.
        if self.rfile.peek(1)[:1] == b"\x16":
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        registry = self.server.registry
        content = registry.contents.get(self.path)
        if content is registry.layer and self.command == "GET":
            registry.layer_requests += 1
            registry.gate.wait()
        self.send_response(200 if content else 404)
        self.send_header("Content-Type", MANIFEST if content and "/manifests/" in self.path else "application/json")
        content = content or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Docker-Content-Digest", digest(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
