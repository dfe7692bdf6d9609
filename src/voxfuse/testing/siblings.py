"""Lets each model file import the modules beside it, without seeing those of any other model file."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import decode_source
from itertools import count
from pathlib import Path
from types import ModuleType

_serial_numbers = count()


def unique_module_name() -> str:
    return f"voxfuse_model_file_{next(_serial_numbers)}"


def imported_packages(source: str) -> set[str]:
    """Returns the first part of each module name that an absolute import in `source` holds."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _is_near(entry: Path, folder: Path) -> bool:
    """Returns whether an entry of the import path is part of the project in `folder`, and not of a package."""
    return (entry.is_relative_to(folder) or folder.is_relative_to(entry.parent)) and not entry.is_relative_to(
        sys.prefix
    )


class Siblings:
    """The modules that one model file has imported from its `folders`, which include any that it adds to `sys.path`.

    Python keeps one module for each name in a process. So these are in `sys.modules` only while their file's code runs.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders, self._is_importable = list(folders), False
        self.modules: dict[str, ModuleType] = {}
        self._claimed: set[str] = set()

    def claim(self, source: str) -> None:
        """Lets `source` import a sibling even if voxfuse has loaded a module of the same name, such as `statistics`."""
        for name in imported_packages(source):
            files = (folder / path for folder in self.folders for path in (f"{name}.py", f"{name}/__init__.py"))
            if name in sys.modules and any(map(Path.is_file, files)) and not self._is_in_folders(sys.modules[name]):
                self._claimed.add(name)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Puts the folders first on the import path, as `python model.py` does. The block may be nested in itself."""
        if self._is_importable:
            yield
            return
        ours = self._claimed | self.modules.keys()
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in ours}
        known_names, known_path = set(sys.modules), list(sys.path)
        sys.path[:0] = map(str, self.folders)
        sys.modules.update(self.modules)
        self._is_importable = True
        try:
            yield
        finally:
            self._is_importable = False
            self._withdraw_folders(known_path)
            self._withdraw_modules(set(sys.modules) - known_names)
            sys.modules.update(hidden)

    def _withdraw_folders(self, known_path: list[str]) -> None:
        ours = []
        for entry in (Counter(sys.path) - Counter(known_path)).elements():
            if (path := Path(entry).resolve()) in self.folders or any(_is_near(path, each) for each in self.folders):
                sys.path.remove(entry)
                ours.append(path)
        self.folders = list(dict.fromkeys([*ours, *self.folders]))

    def _withdraw_modules(self, new_names: set[str]) -> None:
        packages = {name for name in new_names if "." not in name and self._is_in_folders(sys.modules[name])}
        for name in sorted(name for name in new_names if name.partition(".")[0] in packages):
            module = sys.modules.pop(name)
            if name not in self.modules:
                # Dynamo finds a function's globals by its module's name, and remembers the answer for good.
                module.__name__ = unique_module_name()
                sys.modules[module.__name__] = self.modules[name] = module

    def _is_in_folders(self, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin] * spec.has_location) if spec else []
        return any(Path(place).parent.resolve() in self.folders for place in places)

    def sources(self) -> dict[str, str]:
        """Returns the Python text of each module that has been imported so far, by the module's name."""
        paths = {name: str(vars(module).get("__file__")) for name, module in self.modules.items()}
        return {name: decode_source(Path(path).read_bytes()) for name, path in paths.items() if path.endswith(".py")}
