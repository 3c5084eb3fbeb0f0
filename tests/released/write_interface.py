"""Lists the installed package's interface. Run on a release, it writes that release's fixture.

python tests/released/write_interface.py > tests/data/released_v1/interface.json
"""

import enum
import importlib
import inspect
import json
import pkgutil

import torch

import mixprec


def parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return f"<{type(value).__name__}>" if " at 0x" in repr(value) else repr(value)

    listed = inspect.signature(function).parameters.values()
    return " | ".join(f"{x.kind.name} {x.name} {default(x.default) or ''}".strip() for x in listed)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("mixprec")


def public_objects():
    """By their public paths, with the members that mixprec defines."""
    found = pkgutil.walk_packages(mixprec.__path__, "mixprec.")
    for module in [
        mixprec,
        *(importlib.import_module(x.name) for x in found if "._" not in x.name),
    ]:
        own = [name for name, x in vars(module).items() if is_ours(x) and name[0] != "_"]
        for name in getattr(module, "__all__", own):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            yield path, value
            for base in value.__mro__ if inspect.isclass(value) else ():
                for member in vars(base) if is_ours(base) else ():
                    if member[0] != "_" and hasattr(value, member):
                        yield f"{path}.{member}", getattr(value, member)


def has_signature(value):
    if inspect.isclass(value):
        return not issubclass(value, (enum.Enum, BaseException))
    return inspect.isfunction(value) or inspect.ismethod(value)


def schemas():
    return sorted(str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("mp::"))


if __name__ == "__main__":
    objects = dict(public_objects())
    paths = {
        f"{x.__module__}:{x.__name__}": path
        for path, x in objects.items()
        if is_ours(x) and hasattr(x, "__name__") and "." not in path.partition(":")[2]
    }
    interface = {
        "signatures": {k: parameters(x) if has_signature(x) else None for k, x in objects.items()},
        "pickled_as": paths,
        "operators": schemas(),
    }
    print(json.dumps(interface, indent=1, sort_keys=True))
