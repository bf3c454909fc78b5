"""Makes NIXL's module names resolve to farcopy_nixl, wherever NVIDIA's wheels are on the path.

farcopy_nixl.pth installs the hook when Python starts, so this module imports next to nothing.
With FARCOPY_NIXL=nvidia the names resolve to NVIDIA's packages.
"""

import sys

from _farcopy_redirect import Redirect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.metadata import Distribution, DistributionFinder

NAMES = ("nixl", "nixl_cu12", "nixl_cu13")
PACKAGE = "farcopy_nixl"


class _Hook(Redirect):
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
                yield ours if self.farcopy_is_chosen() else nvidia
            except ImportError:  # A wrong FARCOPY_NIXL is for `import nixl` to report.
                return


_HOOK = _Hook(NAMES, PACKAGE, variable="FARCOPY_NIXL", original="nvidia", owner="NVIDIA")
install, replace = _HOOK.install, _HOOK.replace
