"""The Go and Java examples follow a server's feed, and send it events. `make test-bindings` builds them."""

import os
import re
import subprocess

import pytest

import pyfmrt
from support.helpers import ROOT
from support.library import BUILT
from support.runtimes import wait_until
from support.servers import Server

JAVA = BUILT.parent / "java"
EXAMPLES = {
    "go": [BUILT.parent / "go" / "example"],
    "java": ["java", "--enable-native-access=ALL-UNNAMED", "-cp", f"{JAVA}/pyfmrt.jar:{JAVA}/classes/tests", "Example"],
}
ROW = {"site": "site-0", "bid": 0.32, "ad": "ad-3"}


@pytest.mark.parametrize("language", EXAMPLES)
def test_an_example_scores_and_its_click_is_learned(language, tmp_path):
    model, feed = pyfmrt.FFM(pyfmrt.load(ROOT / "models" / "ffm.fmrt").fields), tmp_path / "feed"
    model.learn_many([ROW, ROW | {"ad": "ad-6"}] * 5, [1, 0] * 5)
    model.save(tmp_path / "model.fmrt")

    def run(*arguments, token):
        environment = os.environ | {"LD_LIBRARY_PATH": str(BUILT / "lib"), "PYFMRT_TOKEN": token}
        return subprocess.run([*EXAMPLES[language], feed, *arguments], env=environment, capture_output=True, text=True)

    def stats():
        return server.ok("/v1/stats", Authorization="Bearer secret")

    options = "--state", "state", "--feed", feed, "--click-window", 0.5
    with Server(tmp_path, "model.fmrt", *options, token="secret") as server:
        url = f"http://127.0.0.1:{server.port}"
        wait_until(lambda: any(feed.glob("snapshot-*.fmrt")))
        refused, sent = run(url, token="wrong"), run(url, token="secret")
        assert refused.returncode and "401" in refused.stderr
        assert (sent.returncode, sent.stderr) == (0, "")
        expected = [model.score(ROW | {"ad": ad}) for ad in ("ad-3", "ad-3", "ad-6")]
        assert list(map(float, re.findall(r"[\d.]+", sent.stdout))) == pytest.approx(expected, abs=1e-6)
        wait_until(lambda: stats()["rows"] == 11)
    with pyfmrt.Runtime(tmp_path / "state") as runtime:
        model.learn(ROW, 1)
        assert runtime.score(ROW) == pytest.approx(model.score(ROW))
