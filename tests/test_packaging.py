"""What the installed package promises. tools/check-packaging has the slow checks, which build it."""

import inspect
from pathlib import Path

import pytest

import pyfmrt
from pyfmrt.integrations import prometheus, ray, river, sklearn
from support.helpers import ROOT, run_python
from support.samples import trained


def public_objects():
    """Each exported name, and each member that a class of ours gives it."""
    yield "Collector", prometheus.Collector
    for module in (pyfmrt, pyfmrt.convert, ray, river, sklearn):
        for name in module.__all__:
            yield name, (exported := getattr(module, name))
            for owner in getattr(exported, "__mro__", ()):
                for member, value in vars(owner).items() if owner.__module__.startswith("pyfmrt") else ():
                    generated = member.startswith("set_") and member.endswith("_request")  # by scikit-learn
                    if not (member.startswith("_") or generated) and (callable(value) or hasattr(value, "__get__")):
                        yield f"{name}.{member}", getattr(exported, member)


def test_every_public_name_has_a_docstring():
    found = dict(public_objects())
    assert {"merge", "FFM.score", "FFM.fields", "Runtime.publish", "FMClassifier.learn_one"} <= found.keys()
    # A class must have its own, and a dataclass makes one up from its signature.
    texts = {name: value.__doc__ if inspect.isclass(value) else inspect.getdoc(value) for name, value in found.items()}
    lacking = {name for name, text in texts.items() if not text or text.startswith(f"{name}(")}
    assert lacking == set()


def test_a_repr_says_what_the_model_is():
    model = trained(lambda: pyfmrt.FFM(["site", "ad"], on_unknown_field="ignore"))
    assert repr(model) == "<FFM k=4, binary, 2 fields, 12 features, 300 rows learned>"
    assert repr(model.freeze("int8")).endswith("300 rows learned, read-only int8>")


def test_the_package_and_its_commands_import_no_extra():
    code = """
        import sys, msgpack, numpy
        before = set(sys.modules)
        import pyfmrt.cli
        added = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
        print(*sorted(name for name in added if "cython" not in name.lower() and not name.startswith("_")))
    """
    assert set(run_python(code).split()) - {"numpy"} == {"pyfmrt"}


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["ray", "river", "sklearn"])
def test_a_missing_extra_gives_the_line_that_installs_it(extra):
    code = f"""
        import sys
        sys.modules["{extra}"] = None
        try:
            import pyfmrt.integrations.{extra}
        except ImportError as error:
            print(error)
    """
    assert run_python(code).endswith(f'pip install ".[{extra}]"')
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


def test_the_package_is_typed_and_has_one_version():
    assert (Path(pyfmrt.__file__).parent / "py.typed").exists()
    assert f'\nversion = "{pyfmrt.__version__}"' in (ROOT / "pyproject.toml").read_text()
