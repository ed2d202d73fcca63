"""The public surface of the gemmcore that is imported, as a set of facts: one line of text each.

A program can rely on any fact, so none may be lost. The exception is a fact with " requires " in it, which
binds the program: none of those may be added to something that existed.
"""

import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import pydantic
import torch
import typer

import gemmcore
from gemmcore.bench.suites import SUITES
from gemmcore.cli import app

MODULES = ("", ".formats", ".plugin", ".jit", ".nn", ".testing", ".backends.cuda", ".backends.rocm")
PROTOCOLS = ("__call__", "__getitem__", "__eq__", "__hash__", "__str__")


def public_modules():
    """Those that this version has."""
    names = (f"gemmcore{name}" for name in MODULES)
    modules = (importlib.import_module(name) for name in names if importlib.util.find_spec(name))
    return [module for module in modules if hasattr(module, "__all__")]


def facts():
    return {*_names(), *_hooks(), *_commands(), *_settings(), *_kernels()}


def operators():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemmcore::"))
    return {name: getattr(torch.ops.gemmcore, name.split("::")[1]).default._schema for name in sorted(names)}


def _names():
    for module in public_modules():
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(value):
                yield from _class(path, value)
            elif inspect.isfunction(value):
                yield from _parameters(path, value)


def _class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("gemmcore")]
    for base in cls.__mro__[1:-1]:
        if base not in ours or base.__name__ in gemmcore.__all__:
            yield f"{path} is a {base.__name__}"
    if not issubclass(cls, Exception) or any("__init__" in vars(base) for base in ours):
        yield from _parameters(path, cls)
    names = {name for base in ours for name in vars(base)} - set(dir(pydantic.BaseModel)) - {"__hash__"}
    names |= {name for name in PROTOCOLS if getattr(cls, name, None) and any(name in vars(b) for b in ours)}
    if issubclass(cls, pydantic.BaseModel):
        names |= cls.model_fields.keys()
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in names:
        if not name.startswith("_") or name in PROTOCOLS:
            yield f"{path}.{name}"
            member = getattr(cls, name, None)
            if (inspect.isfunction(member) or inspect.ismethod(member)) and name not in PROTOCOLS[2:]:
                yield from _parameters(f"{path}.{name}", member)


def _parameters(path, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.name.startswith("_"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes {each.kind.description} arguments"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path} takes {each.name} at position {place}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{path} takes {each.name}="
        if each.default is each.empty:
            yield f"{path} requires {each.name}"
        else:
            yield f"{path} defaults {each.name} to {_shown(each.default)}"


def _shown(value):
    """In words that stay the same when a model gains a field."""
    if isinstance(value, pydantic.BaseModel):
        return f"{type(value).__name__}({value.model_dump(exclude_defaults=True) or ''})"
    return repr(str(value) if isinstance(value, Path) else value)


def _hooks():
    modules = [module for name, module in sys.modules.items() if name.startswith("gemmcore.")]
    for value in (value for module in modules for value in vars(module).values()):
        if inspect.isfunction(value) and hasattr(value, "gemmcore_spec"):
            results = "the first result" if value.gemmcore_spec["firstresult"] else "every result"
            yield f"hook {value.__name__} takes {results}"
            yield from (f"hook {value.__name__} gets {name}" for name in inspect.signature(value).parameters)


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        path = f"command {name}"
        yield path
        for each in command.params:
            is_option = each.param_type_name == "option"
            for flag in [*each.opts, *each.secondary_opts] if is_option else ["argument"]:
                yield f"{path} {flag}"
                if each.required:
                    yield f"{path} requires {flag}"
                if each.default is not None:
                    yield f"{path} {flag} defaults to {_shown(each.default)}"
                if each.multiple:
                    yield f"{path} {flag} is repeatable"
                if getattr(each, "is_flag", False):
                    yield f"{path} {flag} takes no value"
    yield from (f"suite {name}" for name in SUITES)


def _settings():
    folders = (
        Path(importlib.import_module(name).__file__).parent for name in ("gemmcore", "gemmcore.backends")
    )
    for source in (source for folder in folders for source in folder.rglob("*.py")):
        for name in re.findall(r'"((?:GEMMCORE|CUPY|XDG)_[A-Z_]+)"', source.read_text("utf-8")):
            yield f"environment variable {name}"


def _kernels():
    return (f"kernel {name}" for name in gemmcore.kernels())
