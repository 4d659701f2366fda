"""The examples in bindings/, which `make test-bindings` builds, and those of the manual."""

import os
import re
import subprocess

import pytest

import pyfmrt
from support import manual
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


PAGE = manual.DOCS / "tasks" / "c-go-java.md"
BUILD_AND_RUN = {
    "c": "cc -Wall -Werror score.c $(pkg-config --cflags --libs pyfmrt) && ./a.out",
    "go": "CGO_ENABLED=1 CC=cc go run .",
    "java": f"java --enable-native-access=ALL-UNNAMED -cp {JAVA}/pyfmrt.jar score.java",
}


@pytest.mark.parametrize("language", BUILD_AND_RUN)
def test_a_program_of_the_manual_gives_pythons_score(language, tmp_path):
    model, row = pyfmrt.FFM({"site": "categorical", "bid": "numeric"}), {"site": "site-3", "bid": 0.27}
    model.learn_many([row, {"site": "other"}] * 5, [1, 0] * 5)
    model.save(tmp_path / "ctr.fmrt")
    (block,) = manual.blocks_of(PAGE, language)
    (tmp_path / f"score.{language}").write_text(block.code)
    (tmp_path / "go.mod").write_text(
        f"module score\ngo 1.21\nrequire pyfmrt v0.0.0\nreplace pyfmrt => {ROOT / 'bindings' / 'go'}\n"
    )
    paths = {"LD_LIBRARY_PATH": str(BUILT / "lib"), "PKG_CONFIG_PATH": str(BUILT / "lib" / "pkgconfig")}
    printed = manual.shell(BUILD_AND_RUN[language], cwd=tmp_path, env=os.environ | paths)
    assert float(printed.split()[0]) == pytest.approx(model.score(row), abs=2e-6)


def test_the_manuals_commands_build_and_run_the_c_example():
    (block,) = manual.blocks_of(PAGE, "sh")
    printed = manual.shell(manual.BUILDING.sub("", block.code), cwd=ROOT)
    assert float(printed.split()[0]) == pytest.approx(pyfmrt.load(ROOT / "models" / "ffm.fmrt").score(ROW), abs=2e-6)
