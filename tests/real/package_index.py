"""A proxy on loopback that plays every package index, with empty modules in place of PyTorch's gigabytes."""

import io
import ssl
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

# Each release of torch, with its torchvision. The last is one from the future.
TORCH = {"2.6.0": "0.21.0", "2.7.1": "0.22.1", "2.10.0": "0.25.0", "2.16.0": "0.29.2", "2.17.0": "0.30.0"}
OTHERS = {
    "timm": "1.0.32",
    "onnx": "1.24.0",
    "onnxscript": "0.7.2",
    "pillow": "13.0.0",
    "onnxruntime": "1.32.0",
    "pycocotools": "2.0.11",
    "segmentation_models_pytorch": "0.6.0",
}


def wheel(name, version, requires=(), files=()):
    content = io.BytesIO()
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(content, "w") as archive:
        for module in ("__init__", "_dynamo", "onnx"):
            archive.writestr(f"{name}/{module}.py", f"__version__ = {version!r}")
        for path, text in files:
            entry = zipfile.ZipInfo(f"{name}-{version}.data/{path}")
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        archive.writestr(f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {other}" for other in requires]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def wheels(local, uv):
    yield from (wheel(name, version) for name, version in OTHERS.items())
    yield wheel("uv", "1.0", files=[("scripts/uv", f'#!/bin/sh\nexec {uv} "$@"')])
    for torch, vision in TORCH.items():
        yield wheel("torch", torch + local)
        yield wheel("torchvision", vision + local, [f"torch=={torch}"])


class PackageIndex:
    """The usual index has its packages under /simple, and PyTorch's own under /whl/BUILD. `down` lists such folders."""

    def __init__(self, folder: Path, uv: Path):
        self.authority, self.uv, self.down = trustme.CA(), uv, set()
        self.authority.cert_pem.write_to_path(certificate := folder / "authority.pem")
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.index = self
        self.env = {"HTTPS_PROXY": f"http://127.0.0.1:{self.server.server_port}", "PIP_CERT": str(certificate)}
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.index.authority.issue_cert(self.path.rpartition(":")[0]).configure_cert(context)
        with context.wrap_socket(self.connection.dup(), server_side=True) as inner:
            Handler(inner, self.client_address, self.server)

    def do_GET(self):
        index = self.server.index
        *folders, package, file = self.path.replace("%2B", "+").split("/")[1:]
        files = dict(wheels(f"+{folders[1]}" if folders[0] == "whl" else "", index.uv))
        prefix = package.replace("-", "_") + "-"
        links = "".join(f'<a href="{name}">{name}</a>' for name in files if name.startswith(prefix))
        content = b"" if folders[0] in index.down else files.get(file, b"") if file else links.encode()
        self.send_response(200 if content else 404)
        self.send_header("Content-Type", "application/zip" if file else "text/html")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
