"""What has been released stays: interface.json may gain entries, and never lose or change one.

`PYTHONPATH=tests python tests/promises/test_interface.py` records additions.
"""

import dataclasses
import functools
import inspect
import json
import typing
from pathlib import Path

import click
import pytest
from promises.json_keys import json_facts

import onnx_autodiff
from onnx_autodiff.cli.main import autodiff

SNAPSHOT = Path(__file__).with_name("interface.json")


def signature_facts(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"{parameter.kind.name} {position}"
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        yield f"{name}({parameter.name}): {place.lower()}, {default}"
    required = [x for x in inspect.signature(function).parameters.values() if x.default is x.empty]
    yield f"{name}: {len(required)} required"


def class_facts(cls):
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") or hasattr(Exception, name):
            continue
        yield f"{cls.__name__}.{name}"
        if inspect.isfunction(member):
            yield from signature_facts(f"{cls.__name__}.{name}", member)
        elif isinstance(member, property) and member.fset:
            yield f"{cls.__name__}.{name}: writable"


def record_facts(cls):
    """The fields of a dataclass and of those in it, with the values of their Literal types."""
    for name, hint in typing.get_type_hints(cls).items():
        yield f"{cls.__name__}.{name}"
        for argument in typing.get_args(hint):
            if isinstance(argument, str):
                yield f"{cls.__name__}.{name}: may be {argument}"
            elif dataclasses.is_dataclass(argument):
                yield from record_facts(argument)


def python_facts():
    for name in onnx_autodiff.__all__:
        yield name
        member = getattr(onnx_autodiff, name)
        if inspect.isclass(member):
            yield from class_facts(member)
        if inspect.isclass(member) and issubclass(member, Exception):
            yield f"{name}: an exception"
        else:
            yield from signature_facts(name, member)
    yield from record_facts(inspect.signature(onnx_autodiff.check, eval_str=True).return_annotation)


def command_facts(command):
    context = command.make_context(command.name, [], resilient_parsing=True)
    yield f"{sum(x.required for x in command.params)} required"
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            yield f"{parameter.name.upper()}: {'one' if parameter.nargs == 1 else 'any number'}"
            continue
        kind = "switch" if parameter.is_flag else "repeatable" if parameter.multiple else "one value"
        default = context.params.get(parameter.name)
        for flag in parameter.opts:
            yield f"{flag}: {kind}" + (f", default {default}" if default not in (None, ()) else "")
            yield from (f"{flag} {choice}" for choice in getattr(parameter.type, "choices", ()))


@functools.cache
def current():
    commands = {"autodiff": autodiff} | {f"autodiff {name}": x for name, x in autodiff.commands.items()}
    flags = {name: list(command_facts(x)) for name, x in commands.items()}
    return {"python": list(python_facts())} | flags | json_facts()


def released():
    return json.loads(SNAPSHOT.read_text())


@pytest.mark.parametrize("part", released())
def test_nothing_is_removed_or_changed(part):
    now = current()[part]
    assert [fact for fact in released()[part] if fact not in now] == []


if __name__ == "__main__":
    snapshot = released()
    for part, facts in current().items():
        snapshot[part] = list(dict.fromkeys([*snapshot.get(part, []), *facts]))
    SNAPSHOT.write_text(json.dumps(snapshot, indent=2) + "\n")
