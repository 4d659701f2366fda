"""Runs the Python and shell examples of the README and the manual. tests/capi/test_capi_examples.py runs the others."""

import os
import re
import shutil
import subprocess

import pytest

from support import manual, peer_files
from support.commands import refusal
from support.helpers import ROOT, run
from support.manual import DOCS, blocks_of

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FIRST, COMPILED = DOCS / "start" / "first-model.md", DOCS / "tasks" / "c-go-java.md"

SERVER = "reader.follow(manual.DOCS / 'operate' / 'serving.md')"
TRAFFIC = """
import itertools, pyfmrt
from support.runtimes import wait_until
rows = itertools.islice(pyfmrt.read("test.csv"), 300)
reader.server.ok("/v1/events", {"events": [{"type": "label", "row": row, "label": label} for row, label in rows]})
wait_until(lambda: sum(path.read_bytes().count(b"\\n") for path in pathlib.Path("outcomes").glob("*.jsonl")) >= 300)
"""
REDIS = """
sys.path.insert(0, str(manual.ROOT / "tools"))
from benchmarks.redis_server import RedisServer
os.environ["EVENTS"] = reader.enter_context(RedisServer(pathlib.Path("redis").absolute())).url
"""
# What a page takes to be running already.
RUNNING = {
    "operate/retraining.md": SERVER + TRAFFIC,
    "operate/rollback.md": SERVER,
    "operate/monitoring.md": SERVER,
    "operate/erasure.md": SERVER,
    "operate/many-hosts.md": REDIS,
}


def name_of(page):
    return os.path.relpath(page, DOCS).removeprefix("../")


def follow(page, folder):
    script = f"""
import os, pathlib, sys
from support import manual
os.chdir({os.fspath(folder)!r})
manual.shorten_sleep()
with manual.Reader() as reader:
    exec({RUNNING.get(name_of(page), "")!r})
    reader.follow(pathlib.Path({os.fspath(page)!r}))
"""
    small_ray = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20), "HOME": str(folder)}
    return run("-c", script, env=small_ray, timeout=600)


def write_other_tools_files(folder):
    (folder / "libffm.model").write_bytes(peer_files.generated("libffm").libffm_binary())
    (folder / "xlearn.model").write_bytes(peer_files.generated("ffm").xlearn_binary())
    for name in ("train.ffm", "test.ffm"):
        (folder / name).write_text("1 0:1:1 1:4:1 2:9:1\n0 0:2:1 1:4:1 2:10:1\n")
    (folder / "train.vw").write_text("1 'a|site espn |ad nike bid:0.4\n-1 2 'b|site cnn |ad puma bid:0.2\n")


@pytest.fixture(scope="module")
def first_model(tmp_path_factory):
    """The folder of a reader who has followed "Your first model", and what that printed."""
    result = follow(FIRST, folder := tmp_path_factory.mktemp("first"))
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


@pytest.fixture
def folder(first_model, tmp_path):
    """Also with the files that the pages take their reader to bring."""
    shutil.copytree(first_model[0], tmp_path, dirs_exist_ok=True)
    write_other_tools_files(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def need_curl():
    if (
        not shutil.which("curl")
        or subprocess.run(["curl", "--json", "{}", "--version"], capture_output=True).returncode
    ):
        (pytest.fail if os.environ.get("PYFMRT_REQUIRE_DATA") else pytest.skip)("this page needs curl 7.82 or later")


def case_of(page):
    """Two Ray clusters that start at once can time out."""
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.xdist_group("ray")] * ("--ray" in page.read_text()))


@pytest.mark.parametrize(
    "page", [case_of(page) for page in PAGES if blocks_of(page, "python", "sh") and page not in (FIRST, COMPILED)]
)
@pytest.mark.slow
def test_the_examples_run(page, folder):
    if any(manual.ADDRESS in block.code for block in blocks_of(page, "sh")):
        need_curl()
    before = (folder / "ctr.fmrt").read_bytes()
    result = follow(page, folder)
    assert result.returncode == 0, result.stderr
    assert "UserWarning" not in result.stderr
    assert page.parent.name == "start" or (folder / "ctr.fmrt").read_bytes() == before, "later pages need this model"


@pytest.mark.slow
def test_the_first_model_is_as_its_page_says(first_model):
    assert blocks_of(FIRST, "text")[0].code in first_model[1]
    metrics = dict(re.findall(r"^(\w+) +([\d.]+)$", first_model[1], re.MULTILINE))
    assert float(metrics["logloss"]) < float(metrics["baseline"])
    assert 0.9 < float(metrics["calibration"]) < 1.1


def test_writing_the_logs_overwrites_nothing(tmp_path):
    (tmp_path / "test.csv").write_text("mine")
    assert "test.csv: this file would be overwritten" in refusal("demo", "--write-logs", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_targets_and_extras_that_are_named_exist():
    text = "".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?:^|`)make ([a-z][a-z-]*)", text, re.MULTILINE))
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    declared = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("\n[")[0]
    extras = set(re.findall(r"^(\w+) =", declared, re.MULTILINE))
    table = (DOCS / "start" / "install.md").read_text().partition("| extra |")[2]
    assert set(re.findall(r"`(\w+)`", table)) == extras
    assert set(",".join(re.findall(r'(?:extra `|"\.\[)([\w,]+)', text)).split(",")) <= extras


def test_the_readmes_links_lead_to_files():
    """`make docs` checks the manual's own."""
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert links and [link for link in links if not (ROOT / link).is_file()] == []


def test_no_example_is_in_a_language_that_nothing_runs():
    """The one `pycon` block is run by tests/convert/test_convert_deepctr.py."""
    for page in PAGES:
        others = {"c", "go", "java"} if page == COMPILED else {"pycon"} if page.name == "other-models.md" else set()
        assert {block.language for block in blocks_of(page)} <= {"python", "sh", "text", "json", "", *others}, page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("python\nimport pyfmrt\npyfmrt.FM(k=-1)", 'page.md", line 5'),
        ("sh\npyfmrt no | cat\ntrue", "choice"),
        (f"sh\ncurl {manual.ADDRESS}/healthz", "needs a server"),
    ],
)
def test_a_broken_example_is_caught(tmp_path, block, message):
    (tmp_path / "page.md").write_text(f"# Title\n\n```{block}\n```\n")
    result = follow(tmp_path / "page.md", tmp_path)
    assert result.returncode == 1 and message in result.stderr
