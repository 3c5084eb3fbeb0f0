"""Compiling plug-ins, and running Python with them."""

import json
import os
import subprocess
import textwrap

from support.process import python_output


def compile_library(output, *arguments, cxx=False):
    compiler = os.environ.get("CXX", "c++") if cxx else os.environ.get("CC", "cc")
    command = [compiler, "-shared", "-fPIC", *map(str, arguments), "-o", str(output)]
    subprocess.run(command, check=True, cwd=output.parent)
    return output


def search_path(*places):
    return os.pathsep.join(map(str, places))


def evaluate(program, *places, **environment):
    """Run `program` with these plug-ins. It returns `result`, and may read the warnings `heard`."""
    script = "\n".join(
        [
            "import json, warnings, torch",
            "heard = []",
            "warnings.showwarning = lambda message, *_, **__: heard.append(str(message))",
            "warnings.simplefilter('always', RuntimeWarning)",
            "import mixprec",
            "from mixprec import _C",
            textwrap.dedent(program),
            "print(json.dumps(result))",
        ]
    )
    output = python_output("-c", script, MIXPREC_PLUGIN_PATH=search_path(*places), **environment)
    return json.loads(output)
