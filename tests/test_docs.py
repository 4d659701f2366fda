"""Runs the examples of the README and the docs: each page's Python, and its lines that call `pyfmrt`, in order."""

import os
import re
import shlex
import sys

import pytest

from support.helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|py|sh|bash)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# An example that names a cluster is not run.
COMMAND = re.compile(r"^(?:\.venv/bin/|python3? -m )?pyfmrt ((?!.*--ray (?!local)).*)$", re.MULTILINE)

LOGS = """
import gzip, os, pyfmrt
from support.samples import mixed_rows

def write_logs(*names):
    for seed, name in enumerate(names):
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(name, "wt") as file:
            print("click,id,site,ad,bid,age", file=file)
            for number, (row, click) in enumerate(zip(*mixed_rows(300, seed))):
                cells = [row.get(field, "") for field in ("site", "ad", "bid", "age")]
                print(click, number, *cells, sep=",", file=file)
"""
MODEL = """
import pyfmrt
fields, row, label = ["site", "cookie"], {"site": "espn", "cookie": "c1"}, 1
model = pyfmrt.FFM(fields)
model.learn(row, label)
"""
# What a page takes its reader to have already, by its path in docs/. A page that is not listed gets nothing.
GIVEN = {
    "commands.md": LOGS + "write_logs('train.csv.gz', 'valid.csv.gz', 'test.csv.gz', 'today.csv')",
    "data.md": LOGS + "write_logs('logs/day-1.csv.gz', 'logs/day-2.csv.gz')",
    "distributed.md": LOGS + "write_logs('logs/day-1.csv', 'logs/day-2.csv', 'valid.csv')",
    "integrations.md": LOGS + "write_logs('train.csv', 'test.csv')",
    "tuning.md": LOGS + "write_logs('train.csv', 'valid.csv')",
    "switching.md": MODEL + "row['topic'] = 'golf'",
    "deployment.md": MODEL
    + """
from types import SimpleNamespace
running, time = [True], SimpleNamespace(sleep=lambda seconds: running.clear())
source = SimpleNamespace(batches_from=lambda offset: [[(row, label)]])
""",
    "operating.md": MODEL
    + """
pyfmrt.Runtime("state", model).publish("feed")
replica, nightly, midnight = pyfmrt.Replica("feed", events="events"), model, 0
""",
    "many-hosts.md": MODEL
    + """
import atexit, os, pathlib, sys, types
from support.helpers import ROOT
sys.path.append(str(ROOT / "tools"))
from benchmarks.redis_server import RedisServer
atexit.register((server := RedisServer(pathlib.Path("redis").absolute())).kill)
os.environ["EVENTS"], running = server.url, [True]
time = types.SimpleNamespace(sleep=lambda seconds: running.clear())
""",
    "converting.md": """
import pyfmrt
for name in ("test.ffm", "today.ffm"):
    with open(name, "w") as file:
        file.write("1 0:17:1 1:4021:1 2:90:1\\n0 0:18:1 1:4021:1 2:91:1\\n")
peer = pyfmrt.FFM(pyfmrt.read("test.ffm").fields)
peer.learn_many(pyfmrt.read("test.ffm"))
pyfmrt.convert.export_model(peer, "ctr.model", "xlearn")
""",
}
# And what one block does, by its first words.
GIVEN_TO_BLOCK = {"rt.begin_switch(": "rt = pyfmrt.Runtime('switching', initial=model)"}


def name_of(page):
    return os.path.relpath(page, ROOT / "docs").removeprefix("../")


def steps_of(page):
    """Python statements. Each block is compiled under the page's name and line, for the traceback."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if block[1].startswith("py"):
            yield from (given for start, given in GIVEN_TO_BLOCK.items() if block[2].startswith(start))
            code = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            yield f"exec(compile({code!r}, {str(page)!r}, 'exec'))"
            continue
        for arguments in COMMAND.findall(block[2].replace("\\\n", " ")):
            command = f"{shlex.quote(sys.executable)} -m pyfmrt {arguments}"
            yield f"__import__('subprocess').run({command!r}, shell=True, check=True)"


def run_page(page, folder):
    (folder / "models").symlink_to(ROOT / "models")
    script = [f"__import__('os').chdir({os.fspath(folder)!r})", GIVEN.get(name_of(page), ""), *steps_of(page)]
    small_ray = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20), "HOME": str(folder)}
    return run("-c", "\n".join(script), env=small_ray, timeout=600)


def case_of(page):
    """Two Ray clusters that start at once can time out."""
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.xdist_group("ray")] * ("--ray" in page.read_text()))


@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if any(steps_of(page))])
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    result = run_page(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "message"), [("python\nimport pyfmrt\npyfmrt.FM(k=-1)", 'page.md", line 5'), ("sh\npyfmrt no", "choice")]
)
def test_a_broken_example_is_caught(tmp_path, block, message):
    (tmp_path / "page.md").write_text(f"# Title\n\n```{block}\n```\n")
    result = run_page(tmp_path / "page.md", tmp_path)
    assert result.returncode == 1 and message in result.stderr
