"""The static build, the Helm chart as installed, the Compose file, the systemd unit and TLS."""

import base64
import hashlib
import io
import json
import os
import socket
import subprocess
import tarfile
from contextlib import suppress

import pytest
import requests

from cluster import CHART, Namespace, run, shell
from harness import Client, wait_for, write_archive

DEPLOY = CHART.parents[1]
TAOD = os.environ["STATIC_TAOD"]
KEY = "a-key-for-these-tests"


def import_image(name, folder):
    """An image of nothing but busybox and the static taod: no C library, no /etc."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(f"{os.environ['WORK']}/kubernetes/image/root/bin", "bin")
        archive.add(TAOD, "bin/taod")
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    config = {
        "os": "linux",
        "architecture": run("dpkg", "--print-architecture").strip(),
        "config": {"Env": ["PATH=/bin"], "Entrypoint": ["/bin/taod"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(folder / "image.tar", "w") as archive:
        files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        for path, content in (files | {"layer.tar": layer.getvalue()}).items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    run("ctr", "images", "import", folder / "image.tar")


def test_the_chart_runs_the_static_build_in_busybox_under_the_restricted_policy(tmp_path):
    import_image("localhost/taod:0.1.0", tmp_path)
    namespace = Namespace(with_role=False)
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    for volume in ("data", "state"):
        (tmp_path / volume).mkdir()
        os.chown(tmp_path / volume, 1000, 1000)
        namespace.claim(volume, tmp_path / volume)
    values = {
        "image": {"repository": "localhost/taod"},
        "data": {"existingClaim": "data"},
        "state": {"existingClaim": "state"},
        "pool": {"image": "localhost/taod:0.1.0", "max_gpus_per_node": 4},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    namespace.helm("install", "taod", CHART, "-f", tmp_path / "values.json", "--wait", "--timeout", "5m")

    address = namespace.list("pods")[0]["status"]["podIP"]
    key = base64.b64decode(namespace.kubectl("get", "secret", "taod-admin", "-ojsonpath={.data.key}")).decode()
    api = Client(f"http://{address}:8470", key)
    # Only headless Services route here. This one gives the server a name in the cluster's DNS.
    spec = {"clusterIP": "None", "selector": {"app.kubernetes.io/name": "taod"}}
    namespace.create(kind="Service", metadata={"name": "by-name"}, spec=spec)
    # A closed port refuses only once its host's name has been resolved.
    script = """
        connect() { taod serve --data-dir $HOME/data --database postgres://taod@$1:1/taod 2>&1; }
        id -u; connect no-such-service
        for try in $(seq 100); do connect by-name | grep 'Connection refused' && exit; sleep 1; done; exit 1
    """
    log = api.log(api.wait_succeeded(api.submit(**shell(script, gpus=1))))
    assert log.startswith("1000\n") and "failed to lookup address" in log
    namespace.wait_clean()


def test_the_compose_file_is_valid():
    compose = ["env", f"TAOD_ADMIN_KEY={KEY}", os.environ["COMPOSE"], "-f", DEPLOY / "compose-mig/compose.yaml"]
    service = json.loads(run(*compose, "config", "--format", "json"))["services"]["taod"]
    assert service["environment"]["NVIDIA_VISIBLE_DEVICES"] == "2:0,3:1,5:1"
    assert service["entrypoint"][:2] == ["/bin/bash", "-c"], "only bash reads the image's BASH_ENV"


def test_the_compose_files_configuration_starts_a_server(start_server):
    server = start_server((DEPLOY / "compose-mig/taod.toml").read_text())
    assert [pool["name"] for pool in server.api.get("/pools")["pools"]] == ["mig"]


def test_the_systemd_unit_is_valid(tmp_path):
    unit = tmp_path / "taod.service"
    unit.write_text((DEPLOY / "taod.service").read_text().replace("/usr/local/bin/taod", TAOD))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "taod.service" not in done.stderr, done.stderr


def make_certificate(folder):
    folder.mkdir(exist_ok=True)
    subject = ["-subj", "/CN=taod", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / "key.pem", "-out", folder / "certificate.pem"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", *subject, *files)


@pytest.fixture
def serve_tls(tmp_path):
    """Starts the server with these files, named relative to its configuration."""
    processes = []

    def serve(certificate="certificate.pem", key="key.pem"):
        (tmp_path / "taod.toml").write_text(f'[tls]\ncertificate = "{certificate}"\nkey = "{key}"\n')
        command = [TAOD, "serve", "--listen=127.0.0.1:0", "--data-dir", tmp_path / "data"]
        command += ["--config", tmp_path / "taod.toml"]
        with (tmp_path / "log").open("w") as log:
            processes.append(subprocess.Popen(command, env={"TAOD_ADMIN_KEY": KEY}, stdout=log, stderr=log))
        said = (tmp_path / "log").read_text
        wait_for(lambda: processes[-1].poll() is not None or "listening on" in said(), "the server to start or fail")
        return said()

    make_certificate(tmp_path)
    yield serve
    for process in processes:
        process.kill()
        process.wait()


def test_tls_serves_beside_silent_clients_and_takes_up_a_renewed_certificate(serve_tls, tmp_path):
    address = serve_tls().split("listening on https://")[1].split()[0]
    api, trust = Client(f"https://{address}", KEY), {"verify": tmp_path / "certificate.pem"}
    silent = [socket.create_connection(("127.0.0.1", address.split(":")[1])) for _ in range(300)]
    dataset = api.checked(
        "POST", "/datasets", json={"name": "d", "type": "image_classification", "format": "raw"}, **trust
    )
    archive = write_archive(tmp_path / "d.tgz", {"images/a.png": os.urandom(3_000_000)})
    api.checked("PUT", f"/datasets/{dataset.json()['id']}/archive", data=archive.read_bytes(), **trust)
    for connection in silent:
        with connection:
            connection.settimeout(120)
            assert connection.recv(1) == b""

    plain = requests.get(f"http://{address}/")
    assert (plain.status_code, plain.text) == (400, "This port takes https://.\n")

    make_certificate(tmp_path)

    def is_trusted():
        with suppress(requests.exceptions.SSLError):
            return api.checked("GET", "/pools", **trust)

    wait_for(is_trusted, "the new certificate")


def test_a_wrong_certificate_or_key_is_named(serve_tls, tmp_path):
    make_certificate(tmp_path / "other")
    assert "cannot read `tls.certificate`" in serve_tls(certificate="absent.pem")
    assert "holds no PEM certificate" in serve_tls(certificate="key.pem")
    assert "PEM key from `tls.key`" in serve_tls(key="certificate.pem")
    assert "cannot be used with" in serve_tls(key="other/key.pem")
