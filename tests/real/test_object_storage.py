"""Datasets from, and results to, MinIO and Azurite. The trainer is the stand-in, with a large checkpoint added."""

import os
import secrets
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, urlsplit

import boto3
import pytest
from azure.storage.blob import BlobServiceClient

from harness import new_postgres_database, wait_for, write_archive

CONFIG = """
allow_hosts = ["127.0.0.1"]
transfer_retries = {retries}
lease_seconds = 3
[pools.local]
runtime = "process"
gpus = ["0"]
"""
IMAGES = {"type": "image_classification", "format": "classification_pyt", "release": "5.2"}
ODD_NAME = "a b+c%20&#é?.txt"
LARGE = 20_000_000


class S3:
    scheme = "s3"

    def __init__(self):
        self.name = f"b{secrets.token_hex(6)}"
        self.fields = {
            "provider": "s3",
            "name": self.name,
            "endpoint": os.environ["S3_ENDPOINT"],
            "key_id": os.environ["S3_ACCESS_KEY"],
            "secret": os.environ["S3_SECRET_KEY"],
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.fields["endpoint"],
            region_name="us-east-1",
            aws_access_key_id=self.fields["key_id"],
            aws_secret_access_key=self.fields["secret"],
        )
        self.create()

    def create(self):
        self.client.create_bucket(Bucket=self.name)

    def remove(self):
        self.client.delete_bucket(Bucket=self.name)

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def read(self, folder):
        keys = [found["Key"] for found in self.client.list_objects_v2(Bucket=self.name, Prefix=folder)["Contents"]]
        return {key[len(folder) :]: self.client.get_object(Bucket=self.name, Key=key)["Body"].read() for key in keys}


class Azure:
    scheme = "azure"

    def __init__(self):
        self.name = f"b{secrets.token_hex(6)}"
        endpoint, account, key = (os.environ[f"AZURE_{name}"] for name in ("ENDPOINT", "ACCOUNT", "KEY"))
        self.fields = {"provider": "azure", "name": self.name, "endpoint": endpoint, "key_id": account, "secret": key}
        service = BlobServiceClient(endpoint, {"account_name": account, "account_key": key})
        self.client = service.get_container_client(self.name)
        self.create()

    def create(self):
        self.client.create_container()

    def remove(self):
        self.client.delete_container()

    def put(self, key, content):
        self.client.upload_blob(key, content, overwrite=True)

    def read(self, folder):
        keys = self.client.list_blob_names(name_starts_with=folder)
        return {key[len(folder) :]: self.client.download_blob(key).readall() for key in keys}


@pytest.fixture(params=[S3, Azure])
def bucket(request):
    return request.param()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With working cloud credentials of the host's own, which the server must never use."""
    programs = tmp_path_factory.mktemp("bin")
    (programs / "classification_pyt").write_text(
        f"#!/bin/sh\nhead -c {LARGE} /dev/urandom >large.bin; echo odd >'{ODD_NAME}'\n"
        "[ -e empty ] || { : >empty; ln -s large.bin link; echo 1 | tee once again; }\n"
        f'exec {Path(__file__).parents[1]}/stand-ins/bin/classification_pyt "$@"\n'
    )
    (programs / "classification_pyt").chmod(0o755)
    return {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "AWS_ENDPOINT_URL": os.environ["S3_ENDPOINT"],
        "AWS_ACCESS_KEY_ID": os.environ["S3_ACCESS_KEY"],
        "AWS_SECRET_ACCESS_KEY": os.environ["S3_SECRET_KEY"],
        "AZURE_STORAGE_ACCOUNT_KEY": os.environ["AZURE_KEY"],
    }


@pytest.fixture(scope="module")
def api(start_module_server, environment):
    return start_module_server(CONFIG.format(retries=1), env=environment).api


def new_workspace(api, bucket, **fields):
    return api.post("/workspaces", {"bucket": bucket.fields | fields})["id"]


def settled(api, dataset):
    return wait_for(lambda: (now := api.get(f"/datasets/{dataset['id']}"))["state"] != "arriving" and now, "the pull")


def files_of(api, thing):
    listed = api.get(f"{thing}/files")["files"]
    return {file["path"]: api.checked("GET", f"{thing}/files/{quote(file['path'])}").content for file in listed}


def put_images(bucket, folder, tmp_path):
    """As NVIDIA's notebooks lay them out."""
    for split in ("train", "val"):
        images = {f"images_{split}/{name}/1.png": name.encode() for name in ("cat", "dog")}
        bucket.put(f"{folder}/images_{split}.tar.gz", write_archive(tmp_path / "archive", images).read_bytes())
    bucket.put(f"{folder}/classes.txt", b"cat\r\ndog\r\n")


def train(api, workspace, dataset):
    model = {"network": "classification_pyt", "release": "5.2", "workspace": workspace}
    model = api.post("/models", model | {"train_datasets": [dataset], "eval_dataset": dataset})
    return api.submit(model=model["id"], action="train")


def assert_delivered(api, bucket, job):
    api.wait_succeeded(job)
    sent = bucket.read(f"results/{job['id']}/")
    assert sent.pop("microservices_log.txt").decode() == api.log(job)
    assert len(sent["large.bin"]) == LARGE and {ODD_NAME, "empty"} <= set(sent) and sent["link"] == sent["large.bin"]
    assert sent == files_of(api, f"/jobs/{job['id']}")


def test_from_a_bucket_folder_to_results_in_the_bucket(api, bucket, tmp_path):
    put_images(bucket, "data/pets", tmp_path)
    bucket.put("data/pets-other/ignored", b"x")
    workspace = new_workspace(api, bucket)
    dataset = api.post("/datasets", IMAGES | {"source": "/data/pets", "workspace": workspace})
    job = train(api, workspace, dataset["id"])
    assert_delivered(api, bucket, job)
    pulled = files_of(api, f"/datasets/{dataset['id']}")
    assert len(pulled) == 5 and pulled["classes.txt"] == b"cat\r\ndog\r\n" and pulled["images_val/dog/1.png"] == b"dog"
    assert all(key.startswith(job["id"]) for key in bucket.read("results/"))

    folder = f"results/{job['id']}/"
    bucket.put(f"{folder}once", b"2\n")
    bucket.put(f"{folder}again", b"cut short")
    api.post(f"/jobs/{job['id']}/resume")
    api.wait_succeeded(job)
    sent = bucket.read(folder)
    assert (sent["once"], sent["again"]) == (b"2\n", b"1\n"), "what seems to be there already is not sent twice"
    assert sent["large.bin"] == api.file(job, "large.bin")


def test_archives_become_the_folders_that_they_are_named_for(api, bucket, tmp_path):
    archives = {
        "images/train.tar.gz": {"train/1.png": b"1"},
        "images/val.tgz": {"2.png": b"2"},
        "masks/train.tar.gz": {"whatever/3.png": b"3"},
    }
    for name, files in archives.items():
        bucket.put(f"set/{name}", write_archive(tmp_path / "archive", files).read_bytes())
    for name in ("set/", "set/images/", "set/unused/", "set/empty", f"set/{ODD_NAME}", "set/.DS_Store"):
        bucket.put(name, b"odd" if ODD_NAME in name else b"")
    new_workspace(api, bucket)

    def pull(path, **fields):
        dataset = settled(api, api.post("/datasets", {"source": f"{bucket.scheme}://{bucket.name}/{path}"} | fields))
        assert dataset["state"] == "ready", dataset
        return files_of(api, f"/datasets/{dataset['id']}")

    plain = {"empty": b"", ODD_NAME: b"odd"}
    assert pull("set/") == {"images/train/1.png": b"1", "images/val/2.png": b"2", "masks/train/3.png": b"3"} | plain
    assert set(pull("set", unpack=False)) == set(archives) | set(plain)
    assert pull("set/images/val.tgz") == {"2.png": b"2"}
    assert pull(f"set/{ODD_NAME}") == {ODD_NAME: b"odd"}


def test_a_listing_is_read_to_its_last_page(api):
    bucket, names = S3(), [f"{number:04}.txt" for number in range(1100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.put(f"many/{name}", b"x"), names))
    dataset = settled(api, api.post("/datasets", {"source": "many", "workspace": new_workspace(api, bucket)}))
    assert [file["path"] for file in api.get(f"/datasets/{dataset['id']}/files")["files"]] == names


def test_wrong_credentials_are_refused_though_the_host_has_right_ones(api, bucket):
    wrong = [({"secret": "d3Jvbmc="}, "403"), ({"secret": ""}, "empty"), ({"name": "absent"}, "404")]
    for fields, words in wrong:
        reply = api.request("POST", "/workspaces", json={"bucket": bucket.fields | fields})
        assert reply.status_code == 400 and words in reply.text, reply.text
        assert bucket.fields["secret"] not in reply.text and bucket.fields["key_id"] not in reply.text


def test_a_missing_folder_a_wrong_layout_and_a_bad_archive_fail_with_details(api, bucket):
    bucket.put("wrong/pictures/1.png", b"1")
    bucket.put("bad/images_train.tar.gz", b"not an archive")
    workspace = new_workspace(api, bucket)

    def failure(source):
        return settled(api, api.post("/datasets", IMAGES | {"source": source, "workspace": workspace}))["failure"]

    assert f"{bucket.name}/absent: the bucket has no such folder" in failure("/absent")["message"]
    assert "404" in failure(f"{bucket.scheme}://absent/data")["message"]
    assert "images_train.tar.gz: the file is not an archive" in failure("/bad")["message"]
    wrong = failure("/wrong")
    assert wrong["found"] == ["pictures"] and "images_train/" in wrong["missing"][0]


def test_results_wait_on_the_server_for_a_bucket_that_has_gone(api, bucket, tmp_path):
    files = {"classes.txt": b"cat", "images_train/cat/1.png": b"", "images_val/cat/1.png": b""}
    dataset = api.upload_dataset("pets", write_archive(tmp_path / "archive", files))
    workspace = new_workspace(api, bucket)
    bucket.remove()
    job = api.wait_state(train(api, workspace, dataset), "failed")
    assert job["failure"]["cause"] == "results-upload" and "404" in job["failure"]["evidence"]
    bucket.create()
    api.post(f"/jobs/{job['id']}/resume")
    assert_delivered(api, bucket, job)
    assert api.job(job)["attempts"] == 1


def test_https_needs_a_certificate_that_the_host_trusts(api, start_server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    request += " -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    write_archive(tmp_path / "data.tar.gz", {"a.txt": b"a"})
    trusting = start_server(CONFIG.format(retries=1), env={"SSL_CERT_FILE": certificate}).api
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        fields = {"source": f"https://localhost:{web.server_port}/data.tar.gz"}
        assert "certificate" in settled(api, api.post("/datasets", fields))["failure"]["message"]
        assert settled(trusting, trusting.post("/datasets", fields))["state"] == "ready"
        web.shutdown()


@contextmanager
def outage():
    rig = [f"{os.environ['REAL']}/rigs/s3.sh"]
    subprocess.run([*rig, "stop", f"{os.environ['WORK']}/s3"], check=True)
    try:
        yield
    finally:
        subprocess.run([*rig, "start", f"{os.environ['WORK']}/s3"], check=True)


def test_an_outage_is_waited_out_but_not_for_ever(api, start_server, tmp_path):
    bucket, patient = S3(), start_server(CONFIG.format(retries=50)).api
    put_images(bucket, "pets", tmp_path)
    fields = [IMAGES | {"source": "pets", "workspace": new_workspace(client, bucket)} for client in (patient, api)]
    with outage():
        waiting = patient.post("/datasets", fields[0])
        assert "refused" in settled(api, api.post("/datasets", fields[1]))["failure"]["message"]
    assert settled(patient, waiting)["state"] == "ready"


class Valve(socketserver.ThreadingTCPServer):
    """Relays to an endpoint, and stalls once `limit` bytes have passed."""

    daemon_threads = True

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), None)
        self.target = urlsplit(endpoint)
        self.endpoint = self.target._replace(netloc=f"127.0.0.1:{self.server_address[1]}").geturl()
        self.passed, self.limit = 0, float("inf")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection((self.target.hostname, self.target.port)) as server:
            threading.Thread(target=self.relay, args=(server, client), daemon=True).start()
            self.relay(client, server)

    def relay(self, source, sink):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                wait_for(lambda: self.passed < self.limit, "the valve to open")
                self.passed += len(chunk)
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def stall_after(self, size):
        self.limit = self.passed + size

    def await_stall(self):
        wait_for(lambda: self.passed >= self.limit, "the transfer to stall")


def test_another_replica_takes_up_a_pull_and_a_delivery(start_server, environment, bucket, tmp_path):
    options = {"database": new_postgres_database(), "data_dir": tmp_path / "data", "key": secrets.token_hex(16)}
    shared = environment | {"TAOD_SECRET_KEY": secrets.token_hex(16)}
    first = start_server(CONFIG.format(retries=8), env=shared, **options)
    put_images(bucket, "pets", tmp_path)
    bucket.put("pets/large.bin", large := secrets.token_bytes(LARGE))
    valve = Valve(bucket.fields["endpoint"])
    workspace = new_workspace(first.api, bucket, endpoint=valve.endpoint)

    valve.stall_after(LARGE * 3 // 4)
    dataset = first.api.post("/datasets", IMAGES | {"source": "pets", "workspace": workspace})
    path = f"/datasets/{dataset['id']}"
    wait_for(lambda: first.api.get(path)["progress"]["bytes"] >= LARGE * 0.7, "most of the download")
    second = start_server(CONFIG.format(retries=8), env=shared, **options)
    first.kill()
    valve.stall_after(LARGE)
    assert settled(second.api, dataset)["state"] == "ready", "it fetches only the rest, or it would have stalled"
    assert second.api.checked("GET", f"{path}/files/large.bin").content == large

    valve.stall_after(LARGE // 2)
    job = train(second.api, workspace, dataset["id"])
    valve.await_stall()
    first.start()
    second.kill()
    assert "sending" in first.api.job(job)["sending"]
    valve.stall_after(float("inf"))
    assert_delivered(first.api, bucket, job)

    keyless = start_server(CONFIG.format(retries=8), **options)
    refusal = keyless.api.request("POST", "/workspaces", json={"bucket": bucket.fields})
    assert refusal.status_code == 503 and "TAOD_SECRET_KEY" in refusal.text and "TAOD_SECRET_KEY" in keyless.output()
