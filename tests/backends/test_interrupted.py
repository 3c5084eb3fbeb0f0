"""An interrupt or a failed allocation, while a backend is chosen or plug-ins load."""

import pytest

import mixprec
from mixprec._core.backends import current_backend
from support.interrupts import interrupted
from support.plugins import evaluate
from support.process import ROOT, python_output


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(("old", "new"), [(None, "portable"), ("portable", None)])
def test_the_old_backend_and_its_reason_stay(error, old, new):
    def choose(name):
        mixprec.set_backend(name)
        return current_backend()

    try:
        wanted = choose(new)
        for before in interrupted(lambda: choose(old), lambda _: mixprec.set_backend(new), error):
            assert current_backend() == before
            assert choose(new) == wanted
    finally:
        mixprec.set_backend(None)


def test_loading_again_finishes_the_job(variants):
    folder = str(variants("table.none", "table.older", "table.version"))
    program = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        from mixprec._core.plugins import load_plugins
        from support.interrupts import interrupted
        load = lambda _: load_plugins({folder!r})
        result = [vars(load(None)) for _ in interrupted(lambda: None, load)]
        result.append(mixprec.backends())
    """
    *loads, backends = evaluate(program)
    assert backends[-3:] == ["portable", "table.none", "table.older"]
    for loaded in loads:
        assert list(loaded["files"]) == backends[-2:]
        (problem,) = loaded["problems"]
        assert "ABI version" in problem


def test_an_import_that_failed_after_loading_plugins_can_be_repeated(variants):
    program = """if True:
        import os, warnings
        try:
            import mixprec
        except ValueError:
            os.environ["MIXPREC_BACKEND"] = "table.none"
        warnings.simplefilter("error", RuntimeWarning)
        import mixprec
        from mixprec._core.backends import current_backend, plugins
        print(*plugins.files, *current_backend())
    """
    settings = {"MIXPREC_PLUGIN_PATH": str(variants("table.none")), "MIXPREC_BACKEND": "abacus"}
    output = python_output("-c", program, **settings)
    assert output == "table.none table.none chosen by MIXPREC_BACKEND\n"
