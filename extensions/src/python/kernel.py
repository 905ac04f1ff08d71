"""Runs cells in one namespace.

Each stdin line is a JSON-encoded cell, and each stdout line is its result. The output of a cell goes to stderr.
"""

from __future__ import annotations

import ast
import base64
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
from typing import Any

MAX_FIGURES = 8


class Kernel:
    def __init__(self) -> None:
        # Cells run in a separate `__main__` module, so that pickle can find their definitions.
        self.module = types.ModuleType("__main__")
        self.loop: Any = None
        self.is_running = False

    def handle_interrupt(self, _signal: int, _frame: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def evaluate_tree(self, tree: ast.Module | ast.Expression, name: str) -> object:
        mode = "eval" if isinstance(tree, ast.Expression) else "exec"
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self.module))
        if not code.co_flags & 0x80:  # CO_COROUTINE
            return value
        import asyncio  # Imported lazily, because the import is slow and few cells need it.

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run_cell(self, source: str, name: str) -> bool:
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        try:
            try:
                self.is_running = True
                tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
                assert isinstance(tree, ast.Module)
                last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
                self.evaluate_tree(tree, name)
                value = self.evaluate_tree(ast.Expression(last.value), name) if isinstance(last, ast.Expr) else None
                if value is not None:
                    print(repr(value))
            finally:
                self.is_running = False
        except BaseException as error:  # noqa: BLE001 - `exit()` in a cell must not end the kernel.
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return False
        return True


def export_figures() -> list[str]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    images: list[str] = []
    if pyplot:
        for number in pyplot.get_fignums()[:MAX_FIGURES]:
            png = io.BytesIO()
            try:
                pyplot.figure(number).savefig(png, format="png")
                images.append(base64.b64encode(png.getvalue()).decode())
            except Exception as error:  # noqa: BLE001
                print(f"Figure {number} could not be drawn: {error}")
        pyplot.close("all")
    return images


def main() -> None:
    cells = os.fdopen(os.dup(0), "rb")
    results = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    kernel = Kernel()
    pid = os.getpid()
    signal.signal(signal.SIGINT, kernel.handle_interrupt)
    sys.modules["__kernel__"] = sys.modules["__main__"]
    sys.modules["__main__"] = kernel.module
    sys.path.insert(0, "")
    for number, line in enumerate(cells, 1):
        succeeded = kernel.run_cell(json.loads(line), f"<cell {number}>")
        if os.getpid() != pid:
            os._exit(0)
        results.write(json.dumps({"ok": succeeded, "images": export_figures()}) + "\n")
        results.flush()


main()
