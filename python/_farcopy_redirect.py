"""An import hook that gives another library's module names to a package that runs on farcopy.

A .pth file installs the hook when Python starts. So this module imports next to nothing, and lies
outside the farcopy package, which would load the library.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class Redirect:
    """A finder and a loader. Each name of a module gives the same object, which is run once.

    The modules in `names`, and those below them, resolve to `target` and the modules below that,
    unless the environment's `variable` is `original`. A name such as "a.b" leaves the rest of the
    package "a" to `owner`, the other library's maker, and works without that package too.
    """

    def __init__(
        self, names: "Sequence[str]", target: str, *, variable: str, original: str, owner: str
    ) -> None:
        self._names = names
        self._tops = {name.partition(".")[0] for name in names}
        self._target = target
        self._variable = variable
        self._original = original
        self._owner = owner
        self._own_specs: dict[str, ModuleSpec | None] = {}

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def replace(self, name: str) -> None:
        """Has the hook import `name`, in place of the module of that name that is being run."""
        from importlib import import_module

        self.install()
        del sys.modules[name]
        if not _find_original(name) and not self.farcopy_is_chosen():
            choice = f"{self._variable} is {self._original}"
            raise ModuleNotFoundError(
                f"{choice}, but {self._owner}'s {name} is not installed", name=name
            )
        import_module(name)

    def farcopy_is_chosen(self) -> bool:
        """The first import decides for the process, since the two libraries' objects do not mix."""
        for name in self._names:
            if module := sys.modules.get(name):
                return getattr(module, "__name__", None) == self._target
        choice = os.environ.get(self._variable) or "farcopy"
        if choice not in ("farcopy", self._original):
            raise ImportError(f"{self._variable} is {choice!r}, not farcopy or {self._original}")
        return choice == "farcopy"

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        top, dot, _ = name.partition(".")
        if top not in self._tops:
            return None
        alias = next((each for each in self._names if f"{name}.".startswith(f"{each}.")), None)
        if alias and self.farcopy_is_chosen():
            return self._find_alias(name, self._target + name.removeprefix(alias))
        if dot:
            return None
        if (original := _find_original(name)) or not self.farcopy_is_chosen():
            return original
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, None, is_package=True)  # It only holds the modules in `names`.

    def _find_alias(self, name: str, real_name: str) -> "ModuleSpec | None":
        from importlib.util import find_spec, spec_from_loader

        real = find_spec(real_name)
        spec = real and spec_from_loader(name, self, origin=real.origin)  # type: ignore[arg-type]
        if real and spec:
            spec.submodule_search_locations = real.submodule_search_locations
            spec.loader_state = real.name
        return spec

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        from importlib import import_module

        module = import_module(spec.loader_state)
        self._own_specs.setdefault(module.__name__, module.__spec__)
        return module

    def exec_module(self, module: "ModuleType") -> None:
        """Puts back the module's own spec, which the import system replaced with the alias's."""
        module.__spec__ = self._own_specs[module.__name__]


def _find_original(name: str) -> "ModuleSpec | None":
    """Searches past the module of that name that calls `replace`, which is no package."""
    from importlib.machinery import PathFinder

    for finder in sys.meta_path:
        if isinstance(finder, Redirect) or not hasattr(finder, "find_spec"):
            continue
        for path in [[folder] for folder in sys.path] if finder is PathFinder else [None]:
            spec = finder.find_spec(name, path)
            if spec and spec.origin and spec.submodule_search_locations:
                return spec
    return None
