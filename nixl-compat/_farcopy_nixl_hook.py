"""Makes NIXL's module names resolve to farcopy_nixl, wherever NVIDIA's wheels are on the path.

farcopy_nixl.pth installs the hook when Python starts, so this module imports next to nothing.
With FARCOPY_NIXL=nvidia the names resolve to NVIDIA's packages.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType

NAMES = ("nixl", "nixl_cu12", "nixl_cu13")
PACKAGE = "farcopy_nixl"


def _farcopy_is_chosen() -> bool:
    """The first import decides for the process, since the two libraries' objects do not mix."""
    for name in NAMES:
        if module := sys.modules.get(name):
            return getattr(module, "__name__", None) == PACKAGE
    choice = os.environ.get("FARCOPY_NIXL") or "farcopy"
    if choice not in ("farcopy", "nvidia"):
        raise ImportError(f"FARCOPY_NIXL is {choice!r}, not farcopy or nvidia")
    return choice == "farcopy"


def _find_nvidia(name: str) -> "ModuleSpec | None":
    """Searches the path past this distribution's own module of that name, which is no package."""
    from importlib.machinery import PathFinder

    for folder in sys.path:
        spec = PathFinder.find_spec(name, [folder])
        if spec and spec.origin and spec.submodule_search_locations:
            return spec
    return None


class _Hook:
    """A finder and a loader. Each name of a module gives the same object, which is run once."""

    def __init__(self) -> None:
        self._own_specs: dict[str, ModuleSpec | None] = {}

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        top, dot, rest = name.partition(".")
        if top not in NAMES:
            return None
        if not _farcopy_is_chosen():
            return None if rest else _find_nvidia(name)

        from importlib.util import find_spec, spec_from_loader

        real = find_spec(PACKAGE + dot + rest)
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

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> "Iterator[Distribution]":
        """Where both are installed, lists the distribution that `import nixl` gives first.

        vLLM checks the version of the first one that provides `nixl`.
        """
        if context and (context.name is not None or context.path is not sys.path):
            return
        from importlib.metadata import distributions

        ours, nvidia = (next(iter(distributions(name=name)), None) for name in (PACKAGE, "nixl"))
        if ours and nvidia:
            try:
                yield ours if _farcopy_is_chosen() else nvidia
            except ImportError:  # A wrong FARCOPY_NIXL is for `import nixl` to report.
                return


_HOOK = _Hook()


def install() -> None:
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)


def replace(name: str) -> None:
    """Has the hook import `name`, in place of the module of that name that is being run."""
    from importlib import import_module

    install()
    del sys.modules[name]
    if not _farcopy_is_chosen() and not _find_nvidia(name):
        raise ModuleNotFoundError(
            f"FARCOPY_NIXL is nvidia, but NVIDIA's {name} is not installed", name=name
        )
    import_module(name)
