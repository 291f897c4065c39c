import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import wait_for

REPO = Path(os.environ["REPO"])
PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def test_the_readmes_curl_commands_run_as_written(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)
    script = "".join(block for block in blocks if "curl " in block)
    # With no configuration the server looks for Docker; this keeps it from the machine's own.
    env = {"PATH": os.environ["PATH"], "DOCKER_HOST": f"unix://{tmp_path}/none"}
    output = tmp_path / "output"
    with output.open("w") as log:
        server = subprocess.Popen([os.environ["TAOD_BIN"], "serve"], cwd=tmp_path, env=env, stdout=log, stderr=log)
    try:
        wait_for(lambda: "listening" in output.read_text() or server.poll() is not None, "the server")
        ran = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert (ran.returncode, ran.stdout) == (0, "step 1\nstep 2\nstep 3\n"), output.read_text()
    finally:
        server.terminate()
        server.wait()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
