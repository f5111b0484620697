"""Triton's interpreter, for machines without a GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def start():
    """Call this before any kernel is defined."""
    os.environ["TRITON_INTERPRET"] = "1"
    if not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    # The interpreter patches `triton.language` anew for each call of a device function, which is most of its time.
    patch, patched = interpreter._patch_lang, set()

    def patch_once_a_launch(function):
        if isinstance(sys._getframe(1).f_locals.get("self"), interpreter.GridExecutor):
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang = patch_once_a_launch


def run_compiled(*arguments):
    """The output of `python *arguments`, in a process where Triton compiles."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
