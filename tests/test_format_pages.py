"""The pages on formats name every key, array, record and version that today's files hold."""

import json
import re

import msgpack
import pytest

import pyfmrt
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire.record_types import RecordType
from support.helpers import ROOT, file_of

ROWS = [{"site": f"s{number % 3}", "ad": f"a{number % 5}"} for number in range(40)]


def page(name):
    return (ROOT / "docs/reference" / name).read_text()


def unnamed(keys, text):
    """Those that stand in no span of code."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(keys) - set(re.findall(r"[\w/]+", " ".join(re.findall(r"`([^`]+)`", prose))))


def trained(kind=pyfmrt.FM, **options):
    model = kind(["site", "ad"], **options)
    model.learn_many(ROWS, [row["ad"] == "a0" for row in ROWS])
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"kind": pyfmrt.FFM, "min_count": 2},
        {"kind": pyfmrt.DeepFM, "optimizer": pyfmrt.Adam()},
        {"optimizer": pyfmrt.SGD(adaptive_l2=True)},
        {"optimizer": pyfmrt.DPAdam(1, 1e-6), "buckets": 8},
    ],
)
def test_a_model_file(options):
    stored, text = msgpack.unpackb(file_of(trained(**options))), page("file-formats.md")
    header, settings = stored["header"], stored["header"]["settings"]
    keys = [*stored, *stored["data"], *header, *header["totals"], *header["arrays"]["index"], *settings]
    assert unnamed([*keys, *settings["rules"], *(settings["network"] or ())], text) == set()
    assert f"| `version` | {stored['version']}." in text
    assert header["arrays"]["index"]["rows"] == int(1.5 * header["features"]) + 1


def test_a_switch_and_a_recommender(tmp_path):
    pyfmrt.SpaceSwitch(trained(), ["site"], ["topic"]).save(tmp_path / "a")
    pyfmrt.Recommender().save(tmp_path / "b")
    switch, recommender = (msgpack.unpackb((tmp_path / name).read_bytes())["header"] for name in "ab")
    keys = [*switch, *switch["switch"], *switch["switch"]["hedge"], *switch["models"], *recommender]
    keys += [*recommender["recommender"], *(name for name in recommender["arrays"] if not name.startswith("model/"))]
    assert unnamed(keys, page("file-formats.md")) == set()


def test_the_json_form(tmp_path):
    pyfmrt.convert.export_model(trained(pyfmrt.DeepFM, min_count=2), tmp_path / "model.json")
    stored, text = json.loads((tmp_path / "model.json").read_text()), page("other-models.md")
    assert unnamed([*stored, *(item["name"].split()[0] for item in stored["network"])], text) == set()
    assert f'`"{stored["format"]}"` and {stored["version"]}.' in text


def test_a_feed_and_a_state_folder(tmp_path):
    with pyfmrt.Runtime(tmp_path / "state", trained()) as runtime:
        for _ in range(2):
            runtime.learn(ROWS[0], 1)
            runtime.publish(tmp_path / "feed")
    delta, text = msgpack.unpackb((tmp_path / "feed/delta-000000000002.delta").read_bytes()), page("runtime-formats.md")
    first_block = next(frames.read_frames(str(tmp_path / "state/checkpoint-000000000001.state")))
    keys = [*delta["header"], *delta["header"]["feed"], *delta["data"], *msgpack.unpackb(first_block.payload)]
    assert unnamed([*keys, *validation._PIECES, *validation._FIRST_PIECES], text) == {"arrays"}  # it is the frame's
    assert f"whose `version` is {delta['version']}. " in text
    assert f"`delta_version`, which is still {delta['header']['delta_version']}," in text
    assert f"the format version, {frames.VERSION}." in text


def test_every_kind_of_record():
    tables = re.findall(
        r"^\| kind \| items \| effect \|\n(.*?)\n\n", page("runtime-formats.md"), re.MULTILINE | re.DOTALL
    )
    cells = re.findall(r"^\| ([\d, ]+) \|", "\n".join(tables), re.MULTILINE)
    assert sorted(int(kind) for cell in cells for kind in cell.split(",")) == sorted(RecordType)
