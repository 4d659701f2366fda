"""Files that change or fail under a reader or a writer, and erasures under `fit`."""

import copy
import errno
import os
import stat
import tempfile

import pytest

import pyfmrt
from pyfmrt.model import trainer_for
from pyfmrt.passes.epochs import Observer
from pyfmrt.scorer import engine_of
from pyfmrt.storage import container
from support.runtimes import in_child

ROWS = [{"user": number} for number in range(0, 30_000, 100)]


@pytest.fixture(scope="module")
def model():
    model = pyfmrt.FM(["user"])
    model.learn_many([{"user": list(range(first, first + 10))} for first in range(0, 30_000, 10)], [0, 1] * 1500)
    return model


@pytest.mark.parametrize("folder", [".", "model.fmrt/none"], ids=["shared copy", "no temporary folder"])
def test_overwriting_a_mapped_file_harms_nobody(model, tmp_path, monkeypatch, folder):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / folder))
    model.save(path := tmp_path / "model.fmrt")

    def serve():
        first, second = (pyfmrt.load(path, mmap=True, verify=verify) for verify in (False, True))
        assert len(list(tmp_path.glob("pyfmrt-*/*"))) == (folder == ".")
        for content in (bytes(path.stat().st_size), b""):
            path.write_bytes(content)
            assert list(first.score_many(ROWS)) == list(model.score_many(ROWS))
        del first, second
        assert not list(tmp_path.glob("pyfmrt-*/*"))

    in_child(serve)


def test_a_file_that_is_overwritten_after_its_checksum_was_read_is_refused(model, tmp_path, monkeypatch):
    model.save(path := tmp_path / "model.fmrt")
    os.utime(path, (0, 0))
    monkeypatch.setattr(container.Reader, "verify", lambda _: path.write_bytes(path.read_bytes()))
    with pytest.raises(pyfmrt.ModelFileError, match="overwritten while it was being read"):
        pyfmrt.load(path)


def test_a_folder_that_fails_to_sync_is_an_error_unless_it_never_could(tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    code = errno.EINVAL
    pyfmrt.FM().save(tmp_path / "model.fmrt")
    code = errno.EIO
    with pytest.raises(pyfmrt.ModelFileError, match="Input/output"):
        pyfmrt.FM().save(tmp_path / "model.fmrt")


@pytest.mark.parametrize("options", [{}, {"max_features": 100}])
def test_an_erasure_outlasts_a_fit_that_keeps_an_earlier_epoch(options):
    class Eraser(Observer):
        def epoch_done(self, epoch):
            if epoch["epoch"] == 2:
                assert model.forget("user", "alice")

    model, rows = pyfmrt.FM(["user"], **options), [{"user": "bob"}] * 20
    model.learn({"user": "alice"}, 1)
    history = trainer_for(engine_of(model), 1).fit(rows, [1] * 20, None, (rows, [0] * 20), None, Eraser())
    assert history[0]["kept"] and model.explain({"user": "alice"})["unseen"] == ["user"] and model.n_features == 1


def test_rows_cannot_add_names_until_the_model_cannot_be_saved():
    model = pyfmrt.FM()
    with pytest.raises(pyfmrt.InputError, match="names would take over"):
        for number in range(140):
            model.learn({f"{number}" + "x" * 500_000: 1}, 1)
    assert len(copy.deepcopy(model).fields) == 8
