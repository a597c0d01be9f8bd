"""Copies the user's code once, so that an edit cannot change a run under way."""

import ast
import hashlib
import importlib.util
import io
import json
import re
import traceback
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from tfx_convoy import storage
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError, require_utf8

_OFFLINE_NOTE = (
    "These workers run in a private network; to let the module download, "
    "pass --no-private-network, or Distribution(private_network=False)."
)
_OFFLINE = re.compile("Network is unreachable|name resolution|Connection refused")


class ModuleSources(Record):
    folder: str
    """It tells where the files were found. Tracebacks and `__file__` point there."""
    main: str
    files: dict[str, str]
    """They are the model module and what it imports from its own folder, by relative path."""

    @property
    def paths(self) -> set[str]:
        return {f"{self.folder}/{name}" for name in self.files}

    def code(self) -> dict[str, str]:
        """Return the files without their comments and layout, which do not shape a model."""
        return {
            "" if name == self.main else name: ast.unparse(ast.parse(text))
            for name, text in self.files.items()
        }

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.code(), sort_keys=True).encode()).hexdigest()[:16]


def read_module_file(file: str | Path, role: str = "model module") -> ModuleSources:
    path = Path(file).expanduser().absolute()
    require_utf8(f"the {role}", str(path))
    if not path.is_file():
        raise InputError(f"the {role} {file} does not exist; give a Python file's path")
    if path.suffix != ".py":
        raise InputError(f"the {role} {file} is not a .py file; give a Python file's path")

    def read(name: str) -> bytes | None:
        source = path.parent / name
        with storage.reporting("read", str(source)):
            return source.read_bytes() if source.is_file() else None

    return _collect(str(path.parent), path.name, read)


def read_importable_module(name: str) -> ModuleSources:
    """Only the module's own file is copied. Workers import the rest of its package as usual."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        raise InputError(f"there is no Python module {name}; install it, or give a module_file")
    path = Path(spec.origin)
    root = path.parents[name.count(".") + (path.name == "__init__.py")]
    main = path.relative_to(root).as_posix()
    return _collect(str(root), main, lambda file: path.read_bytes() if file == main else None)


def read_module_wheel(module_name: str, wheel_url: str) -> ModuleSources:
    """Read a module that TFX has packaged as `module_name@wheel_url`."""
    with storage.open_input(wheel_url) as stream:
        wheel = zipfile.ZipFile(io.BytesIO(stream.read()))
    names = set(wheel.namelist())
    return _collect(wheel_url, f"{module_name}.py", lambda n: wheel.read(n) if n in names else None)


def _collect(folder: str, main: str, read: Callable[[str], bytes | None]) -> ModuleSources:
    files: dict[str, str] = {}
    pending = [main]
    while pending:
        name = pending.pop()
        if name in files or (data := read(name)) is None:
            continue
        try:
            tree = ast.parse(data, filename=f"{folder}/{name}")
            files[name] = importlib.util.decode_source(data)
        except (SyntaxError, ValueError) as error:
            details = "".join(traceback.format_exception_only(error)).rstrip()
            raise InputError(f"{folder}/{name} is not valid Python:\n{details}") from None
        pending += _imported_paths(tree, PurePosixPath(name).parent.parts)
    return ModuleSources(folder=folder, main=main, files=dict(sorted(files.items())))


def _imported_paths(tree: ast.AST, package: tuple[str, ...]) -> Iterator[str]:
    """Yield every relative path that one of the tree's import statements could load."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            targets = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            targets = [[*base, alias.name] for alias in node.names]
        else:
            continue
        for parts in targets:
            for length in range(1, len(parts) + 1):
                stem = "/".join(parts[:length])
                yield from (f"{stem}.py", f"{stem}/__init__.py")


def describe_user_error(error: BaseException, user_files: set[str]) -> str | None:
    """Return the traceback from the user's first frame on, or None if no frame is theirs."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename not in user_files:
        trace = trace.tb_next
    if trace is None:
        return None
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def offline_note(message: str) -> str:
    return f"\n{_OFFLINE_NOTE}" if _OFFLINE.search(message) else ""
