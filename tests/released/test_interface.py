"""Programs and pickles that were written against a release still find what they name."""

import json
import pickle
import pkgutil
import re
from pathlib import Path

import pytest

import mixprec
from mixprec._core.aliases import MOVED
from released.write_interface import parameters, schemas
from support.process import python_output

FILES = Path(__file__).parents[1] / "data" / "released_v1"
RELEASED = json.loads((FILES / "interface.json").read_text())


def parse(signature):
    """The kind, name and default, if any, of each parameter."""
    return [tuple(x.split(" ", 2)) for x in signature.split(" | ") if x]


def breaks(old, new):
    """Why a call that the old signature took could mean something else now."""
    old, new = parse(old), parse(new)
    positional = [x for x in old if "POSITIONAL" in x[0]]
    if new[: len(positional)] != positional:
        return "its positional parameters changed"
    if lost := [x[1] for x in old if x not in new]:
        return f"{lost} changed"
    if required := [x[1] for x in new if x not in old and len(x) == 2 and "VAR_" not in x[0]]:
        return f"{required} are required"
    return None


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4, **f: None, True),
        (lambda a, c=2, b=1, *, d=3: None, False),
        (lambda a, b=2, *, d=3: None, False),
        (lambda a, *, b=1, d=3: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, d=3, e: None, False),
    ],
)
def test_what_counts_as_a_break(new, is_compatible):
    old = parameters(lambda a, b=1, *, d=3: None)
    assert (breaks(old, parameters(new)) is None) == is_compatible


def test_signatures():
    found = {path: pkgutil.resolve_name(path) for path in RELEASED["signatures"]}
    faults = {
        path: fault
        for path, old in RELEASED["signatures"].items()
        if old is not None and (fault := breaks(old, parameters(found[path])))
    }
    assert faults == {}


def test_operators():
    """Saved graphs name the private ones too. Declaring a mutation changes no call."""
    present = {re.sub(r"\(\w+!\)", "", schema) for schema in schemas()}
    assert [schema for schema in RELEASED["operators"] if schema not in present] == []


def test_public_names_unpickle_from_their_released_paths():
    for old, public in RELEASED["pickled_as"].items():
        if old.startswith("mixprec.compat.ipex.core:"):  # Closures, which never had a path.
            continue
        pickled = "c{}\n{}\n.".format(*old.split(":")).encode()
        assert pickle.loads(pickled) is pkgutil.resolve_name(public), old


def test_each_alias_leads_somewhere_and_hides_no_module():
    package = Path(mixprec.__file__).parent
    for old, new in MOVED.items():
        assert pkgutil.resolve_name(f"mixprec.{new}") is not None
        name = old.partition(":")[0]
        path, module = package / name.replace(".", "/"), pkgutil.resolve_name(f"mixprec.{name}")
        assert path.with_suffix(".py").exists() == hasattr(module, "__file__"), old


def test_a_pickle_imports_the_package_itself():
    pickled = b"cmixprec._executor.executor\nExecutor\n."
    output = python_output("-c", f"import pickle; print(pickle.loads({pickled!r}).__name__)")
    assert output.split() == ["Executor"]
