"""Pools on the cluster of `rig_up kubernetes`. Servers get only the rights of the Helm chart's Role."""

import asyncio
import json
import os
import secrets
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import id_of, wait_for

CHART = Path(__file__).parents[2] / "deploy/helm/taod"
IMAGE = os.environ["K8S_IMAGE"]
CA = Path(os.environ["KUBECONFIG"]).with_name("ca.crt")


def run(*command, stdin=None):
    done = subprocess.run([str(word) for word in command], input=stdin, text=True, capture_output=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


class Namespace:
    """A new namespace, driven as the cluster's admin."""

    def __init__(self, read_nodes=False, with_role=True):
        self.name = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", self.name)
        if with_role:
            options = ["--set", f"rbac.readNodes={str(read_nodes).lower()}", "--show-only", "templates/rbac.yaml"]
            self.kubectl("apply", "-f-", stdin=self.helm("template", "taod", CHART, *options))
            self.token = self.kubectl("create", "token", "taod").strip()
        wait_for(lambda: self.list("serviceaccounts", "--field-selector=metadata.name=default"), "a service account")

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--cache-dir", CA.with_name("cache"), "-n", self.name, *arguments, stdin=stdin)

    def helm(self, *arguments):
        return run("helm", "-n", self.name, *arguments)

    def list(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, "-ojson", *options))["items"]

    def of_job(self, kinds, job):
        return self.list(kinds, "-l", f"taod/job={id_of(job)}")

    def name_of(self, kind, job):
        return wait_for(lambda: self.of_job(kind, job), f"the job's {kind}")[0]["metadata"]["name"]

    def create(self, **manifest):
        self.kubectl("create", "-f-", stdin=json.dumps({"apiVersion": "v1", **manifest}))

    def claim(self, name, folder):
        """Makes a PersistentVolumeClaim on a folder of the node."""
        volume, size = f"{self.name}-{name}", {"storage": "1Gi"}
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        spec = {**both, "capacity": size, "hostPath": {"path": str(folder)}}
        self.create(kind="PersistentVolume", metadata={"name": volume}, spec=spec)
        spec = {**both, "volumeName": volume, "resources": {"requests": size}}
        self.create(kind="PersistentVolumeClaim", metadata={"name": name}, spec=spec)

    def wait_clean(self, *jobs):
        """Until nothing is left of these jobs, or of any."""
        selector = f"taod/job in ({','.join(map(id_of, jobs))})" if jobs else "taod/job"
        wait_for(lambda: not self.list("jobs,pods,secrets,services", "-l", selector), "every object to be deleted")

    def pool(self, folder, settings="", relay=None, data_dir=None, claim=None):
        """Arguments for `start_server`: one pool, `k8s`, with these further settings."""
        folder = Path(folder)
        data_dir = data_dir or folder / "data"
        data_dir.mkdir(parents=True, exist_ok=True)
        direct = {"server": "https://127.0.0.1:443", "certificate-authority": str(CA)}
        kubeconfig = folder / f"kubeconfig-{secrets.token_hex(4)}"
        content = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "rig", "user": "taod"}}],
            "clusters": [{"name": "rig", "cluster": {"server": relay.url} if relay else direct}],
            "users": [{"name": "taod", "user": {"token": self.token}}],
        }
        kubeconfig.write_text(json.dumps(content))
        volume = f'claim = "{claim}"' if claim else f'host_path = "{data_dir}"'
        config = f"""
            [pools.k8s]
            executor = "kubernetes"
            namespace = "{self.name}"
            image = "{IMAGE}"
            {volume}
            {settings}
        """
        return {"config": config, "data_dir": data_dir, "env": {"KUBECONFIG": kubeconfig}}


class Relay:
    """Stands between one server and the API server, to cut the line or delay one request."""

    def __init__(self):
        self.held = threading.Event()
        self._answered = threading.Event()
        self._released = threading.Event()
        self._to_hold = self._answer = None
        self._cut = False
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        listener = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def hold_creation_of(self, kind):
        """The next such request waits for `release`, and is then delivered even if its sender has died."""
        self._to_hold = f"/{kind}?fieldValidation".encode()

    def release(self):
        """Returns the start of the API server's answer."""
        self._released.set()
        wait_for(self._answered.is_set, "the held request's answer")
        return self._answer

    @contextmanager
    def cut(self):
        self._cut = True
        self._loop.call_soon_threadsafe(lambda: [writer.close() for writer in self._writers])
        try:
            yield
        finally:
            self._cut = False

    async def _serve(self, from_client, to_client):
        context = ssl.create_default_context(cafile=CA)
        from_api, to_api = await asyncio.open_connection("127.0.0.1", 443, ssl=context)
        self._writers |= {to_client, to_api}
        delayed = False

        async def requests():
            nonlocal delayed
            while (data := await from_client.read(1 << 20)) and not self._cut:
                if self._to_hold and self._to_hold in data:
                    self._to_hold = None
                    self.held.set()
                    await asyncio.to_thread(self._released.wait, 600)
                    delayed = True
                to_api.write(data)
            if delayed:
                await asyncio.to_thread(self._answered.wait, 600)

        async def answers():
            while data := await from_api.read(1 << 20):
                if delayed and not self._answered.is_set():
                    self._answer = data
                    self._answered.set()
                to_client.write(data)

        directions = [asyncio.create_task(requests()), asyncio.create_task(answers())]
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        for direction in directions:
            direction.cancel()
            with suppress(OSError, asyncio.CancelledError):
                await direction
        for writer in (to_client, to_api):
            writer.close()
            self._writers.discard(writer)


def shell(script, **request):
    return {"command": ["sh", "-c", script], **request}


# In a script: waits until the test calls `let_go`.
WAIT = "until [ -e go ]; do sleep 0.2; done"


def results_dir(server, job):
    return next(path for path in (server.data_dir / "users").rglob(id_of(job)) if path.is_dir())


def let_go(server, job):
    (results_dir(server, job) / "go").touch()
