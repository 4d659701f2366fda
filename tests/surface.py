"""Lists the public interface, one name or flag to a line. Run it to print what tests/surface.txt should hold."""

import argparse
import importlib
import inspect
import pkgutil

import pyfmrt
import pyfmrt.cli
import pyfmrt.integrations


def _signature(function):
    """Without annotations, which are no promise, and print differently from one Python to the next."""
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _is_ours(kind):
    return kind.__module__.split(".")[0] == "pyfmrt"


def _class_lines(name, kind, listed):
    bases = [base for base in kind.__mro__[1:] if base in listed or base in (ValueError, MemoryError)]
    inherited = {ancestor for base in bases for ancestor in base.__mro__}
    own = [ancestor for ancestor in kind.__mro__ if _is_ours(ancestor) and ancestor not in inherited]
    constructed = any(inspect.isfunction(vars(ancestor).get("__init__")) for ancestor in own)
    constructed &= kind is not pyfmrt.Dataset  # users get one from pyfmrt.read
    yield name + (_signature(kind) if constructed else "") + "".join(f" is {base.__name__}" for base in bases)
    for member in sorted({member for ancestor in own for member in vars(ancestor) if not member.startswith("_")}):
        value = getattr(kind, member)
        if callable(value) and not _is_made_by_sklearn(value):
            yield f"{name}.{member}{_signature(value)}"
        elif member not in getattr(kind, "__dataclass_fields__", ()) and not callable(value):
            yield f"{name}.{member}"


def _is_made_by_sklearn(function):
    return "sklearn.utils" in (getattr(function, "__module__", None) or "")


def _module_lines(module):
    members = {name: getattr(module, name) for name in sorted(getattr(module, "__all__", ()))}
    classes = [member for member in members.values() if inspect.isclass(member)]
    for name, member in members.items():
        if inspect.ismodule(member):
            yield from _module_lines(member)
        elif inspect.isclass(member):
            yield from _class_lines(f"{module.__name__}.{name}", member, classes)
        else:
            yield f"{module.__name__}.{name}{_signature(member)}"


def _command_lines(parser):
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in sorted(commands.choices.items()):
        for action in command._actions:
            if not isinstance(action, argparse._HelpAction):
                choices = f" {'|'.join(sorted(action.choices))}" if action.choices else ""
                yield f"pyfmrt {name} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def lines():
    yield from _module_lines(pyfmrt)
    for found in pkgutil.iter_modules(pyfmrt.integrations.__path__):
        yield from _module_lines(importlib.import_module(f"pyfmrt.integrations.{found.name}"))
    yield from _command_lines(pyfmrt.cli._parser())


if __name__ == "__main__":
    print(*lines(), sep="\n")
