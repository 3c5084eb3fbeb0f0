"""The reference has every public name, with the signature that it really has."""

import enum
import importlib
import inspect
import operator
import pkgutil
import re
import sys

import pytest
import torch

import mixprec
import mixprec.compat
from mixprec.__main__ import main
from support.process import ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", REFERENCE, re.MULTILINE))
OPERATORS = "torch.ops.mp"
MODULES = {
    "mixprec": mixprec,
    "mixprec.nn": mixprec.nn,
    "mixprec.distributed": mixprec.distributed,
}
# These import an optional package on first use, so `__all__` leaves them out.
LAZY = {"mixprec": ["QuantizationConfig"]}


def entries(namespace):
    """The names that open each list item. Those in one item share the last one's signature."""
    for heading, text in SECTIONS.items():
        if namespace == (heading if heading in (*MODULES, OPERATORS) else "mixprec"):
            for names, signature in re.findall(
                r"^- ((?:`[\w.]+`, )*`[\w.]+)(\(.*?\))?`", text, re.M
            ):
                yield from ((name, signature) for name in re.findall(r"[\w.]+", names))


def spelled(default):
    """A default as a user would type it."""
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    return repr(default).replace("'", '"')


class Verbatim(str):
    __repr__ = str.__str__


def signature_of(thing):
    if isinstance(thing, enum.EnumMeta):
        return ""
    parameters = [
        x.replace(
            annotation=x.empty,
            default=x.empty if x.default is x.empty else Verbatim(spelled(x.default)),
        )
        for x in inspect.signature(thing).parameters.values()
        if x.name != "self"
    ]
    return str(inspect.Signature(parameters))


def operator_signatures(name):
    """One for each overload, except those that only give the default one's arguments new types."""
    packet = getattr(torch.ops.mp, name)
    signatures = {}
    for overload in sorted(packet.overloads(), key=lambda x: x != "default"):
        arguments = re.search(r"\((.*)\) ->", str(getattr(packet, overload)._schema))[1]
        untyped = [argument.split()[-1] for argument in arguments.split(", ")]
        names = tuple(argument.partition("=")[0] for argument in untyped)
        signatures.setdefault(names, f"({', '.join(untyped)})")
    return signatures.values()


@pytest.mark.parametrize("namespace", MODULES)
def test_every_public_name_is_listed(namespace):
    module = MODULES[namespace]
    public = {*module.__all__, *LAZY.get(namespace, [])}
    submodules = {name for name in public if f"{namespace}.{name}" in MODULES}
    assert {name for name, _ in entries(namespace) if "." not in name} == public - submodules


@pytest.mark.parametrize("namespace", MODULES)
def test_signatures_are_the_real_ones(namespace):
    listed = list(entries(namespace))
    module = MODULES[namespace]
    assert listed == [(name, signature_of(operator.attrgetter(name)(module))) for name, _ in listed]


def test_operators_are_listed_with_their_schemas():
    registered = torch._C._dispatch_get_all_op_names()
    public = {match[1] for name in registered if (match := re.match(r"mp::([a-z]\w*)", name))}
    expected = {(name, signature) for name in public for signature in operator_signatures(name)}
    assert set(entries(OPERATORS)) == expected


def test_commands_are_listed_with_their_options(monkeypatch, capsys):
    def help_of(*command):
        monkeypatch.setattr(sys, "argv", ["mixprec", *command, "--help"])
        with pytest.raises(SystemExit):
            main()
        return capsys.readouterr().out

    def options(text):
        return set(re.findall(r"\[(--[\w-]+)", text))

    listed = re.findall(r"^\| `([\w-]+)(.*?)` \|", SECTIONS["Commands"], re.MULTILINE)[1:]
    commands = re.findall(r"^    (\w[\w-]*)", help_of(), re.MULTILINE)
    assert {name: options(rest) for name, rest in listed} == {
        name: options(help_of(name)) for name in commands
    }


def test_environment_variables_are_listed():
    sources = "".join(path.read_text() for path in ROOT.glob("python/mixprec/**/*.py"))
    read = set(re.findall(r'"(MIXPREC_\w+)"', sources))
    assert set(re.findall(r"MIXPREC_\w+", SECTIONS["Environment variables"])) == read


def test_the_adapters_names_are_in_the_page_on_migrating():
    code = " ".join(re.findall(r"`+([^`]+)`+", (ROOT / "docs/migrating.md").read_text()))
    words = set(re.findall(r"\w+", code))
    # The page lists each of IPEX's flags once, rather than its three functions.
    words |= {f"{verb}_{word}" for word in words for verb in ("enable", "disable", "get")}
    found = pkgutil.walk_packages(mixprec.compat.__path__, "mixprec.compat.")
    modules = [importlib.import_module(x.name) for x in found if "._" not in x.name]
    names = {
        name
        for module in modules
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    assert names and not names - words
