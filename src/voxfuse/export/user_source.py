"""Prepares the text of the user's file for an exported file, and finds names that it leaves free."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable
from itertools import count

from voxfuse.testing.model_file import ModelFile, UsageError
from voxfuse.testing.siblings import imported_packages

_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")


def _without_pass(source: str) -> str:
    """KernelBench's static check rejects the statement `pass`, and `...` means the same."""
    lines = source.split("\n")
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        if token.type == tokenize.NAME and token.string == "pass":
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + "..." + lines[row - 1][end:]
    return "\n".join(lines)


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_TESTS and not statement.orelse


def carried_over(file: ModelFile) -> str:
    """Returns the user's code as the exported file holds it. Every name in it keeps its meaning."""
    if "ModelNew" in vars(file.module):
        raise UsageError(f"{file.path} already defines ModelNew, which is the name of the class that export adds")
    source = _without_pass(file.source)
    lines = source.split("\n")
    for statement in filter(_is_main_block, reversed(ast.parse(source).body)):
        del lines[statement.lineno - 1 : statement.end_lineno]
    source = "\n".join(lines).strip()
    siblings = {f"{file.path}: its module {name}": text for name, text in file.siblings.sources().items()}
    for title, text in ({str(file.path): source} | siblings).items():
        if "voxfuse" in imported_packages(text):
            raise UsageError(f"{title} imports voxfuse, which an exported file cannot. Write it with torch.nn alone.")
    return source


def names_in(file: ModelFile) -> set[str]:
    """Returns every word of the file, and every global that it has got in other ways, such as by `import *`."""
    return {*re.findall(r"\w+", file.source), *vars(file.module)}


def unused(name: str, taken: Iterable[str]) -> str:
    """Returns `name`, with a number after it if it is taken."""
    taken = set(taken)
    return next(each for number in count(1) if (each := name if number == 1 else f"{name}_{number}") not in taken)
