"""Other projects' private names are used in one folder each, and have tests."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

from structure.source import folder_of, imports, modules

# The folder -> where the tests are that fail when one of its private names changes.
HOMES = {"_torch": "torch_internals", "_hf": "hf_internals"}
HUGGING_FACE = ("transformers", "peft", "accelerate", "huggingface_hub")
# What any subclass of Module reads and overrides. tests/torch_internals checks these too.
MODULE_PROTOCOL = {
    *("_parameters", "_buffers", "_modules"),
    *("_apply", "_save_to_state_dict", "_load_from_state_dict"),
}
NAMED_TUPLE = {"_replace", "_fields", "_asdict", "_make"}
# These go on working after what they look at has changed, and give another answer.
INTROSPECTION = {
    *("_getframe", "_current_frames", "currentframe", "f_back", "f_locals", "f_lasti"),
    *("get_objects", "get_referrers", "FunctionType", "CodeType", "co_code"),
}
# No hook fires for `model.forward(x)`, so IPEX's int8 toggle needs this. It checks itself.
STACK_READER = "mixprec._torch.call_stack"


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and not name.startswith("_mp_")


@functools.cache
def stock_names():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    layers = (torch.nn.Conv1d(1, 1, 1), torch.nn.MultiheadAttention(1, 1))
    objects = (*layers, torch.zeros(1), optimizer, torch.amp.GradScaler("cpu"))
    return {name for each in objects for name in dir(each)}


def defined_in(tree):
    """What the classes define, and what is stored on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                yield from (getattr(x, "name", None) or getattr(x, "id", "") for x in targets)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else ""


def attributes(tree):
    """The line and name of each attribute, also where a string names it."""
    for node in ast.walk(tree):
        keys = []
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Subscript) and "vars(" in ast.unparse(node.value):
            keys = [node.slice]
        elif isinstance(node, ast.Call) and re.search(r"attr$|^vars\(", ast.unparse(node.func)):
            keys = node.args[:2]
        yield from ((x.lineno, str(x.value)) for x in keys if isinstance(x, ast.Constant))


def foreign_names(tree, ours=frozenset()):
    for line, path in imports(tree):
        if not path.startswith("mixprec"):
            yield from ((line, part) for part in path.split(".") if is_private(part))
    for line, name in attributes(tree):
        is_ours = name in ours and name not in stock_names()
        if is_private(name) and not is_ours and name not in MODULE_PROTOCOL | NAMED_TUPLE:
            yield line, name


@functools.cache
def our_names():
    return frozenset(name for tree in modules().values() for name in defined_in(tree))


@pytest.mark.parametrize(
    "code",
    [
        "from torch._C import _is_tracing",
        "from torch.utils import _pytree",
        "torch._C.anything()",
        "getattr(optimizer, '_opt_called', False)",
        "vars(module).get('_is_fsdp_managed_module')",
        "vars(module)['_forward_hooks']",
    ],
)
def test_each_spelling_is_found(code):
    assert list(foreign_names(ast.parse(code)))


def test_private_names_stay_at_home():
    strays = [
        f"{module}:{line} {name}"
        for module, tree in modules().items()
        for line, name in foreign_names(tree, our_names())
        if folder_of(module) != "_torch" and (folder_of(module) != "_hf" or name in stock_names())
    ]
    strays += [
        f"{module}:{line} {path}"
        for module, tree in modules().items()
        for line, path in imports(tree)
        if (path.partition(".")[0] in HUGGING_FACE and folder_of(module) != "_hf")
        or (re.match(r"torch\b.*\._[A-Za-z]", path) and folder_of(module) != "_torch")
    ]
    assert strays == []


@pytest.mark.parametrize("folder", HOMES)
def test_each_private_name_has_a_test(folder):
    """A test names it, or calls the function or class of ours that holds it."""
    tests = (Path(__file__).parents[1] / HOMES[folder]).glob("test_*.py")
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in tests)))
    untested = MODULE_PROTOCOL - words if folder == "_torch" else set()
    for module, tree in modules().items():
        for statement in tree.body if folder_of(module) == folder else ():
            names = {name for _, name in foreign_names(statement, our_names())}
            names |= set(
                re.findall(r"private(?:_or)?\('[\w.]+:(?:\w+\.)*(\w+)'", ast.unparse(statement))
            )
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            holders = {getattr(x, "name", None) or getattr(x, "id", "") for x in targets}
            if holders.isdisjoint(words):
                untested |= {f"{module} {name}" for name in names - words}
    assert untested == set()


def test_nothing_reads_frames_or_the_collector():
    uses = [
        f"{module}:{line} {name}"
        for module, tree in modules().items()
        for line, path in (*attributes(tree), *imports(tree))
        if (name := path.rpartition(".")[2]) in INTROSPECTION and module != STACK_READER
    ]
    assert uses == []


def test_no_error_is_swallowed_to_choose_a_path():
    handlers = [
        f"{module}:{node.lineno}"
        for module, tree in modules().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ExceptHandler) and isinstance(node.body[0], ast.Pass)
    ]
    assert handlers == []
