"""Makes `mooncake.engine` resolve to farcopy_mooncake, and leaves the rest of `mooncake` alone.

farcopy_mooncake.pth installs the hook when Python starts. With FARCOPY_MOONCAKE=original the name
resolves to Mooncake's own module.
"""

from _farcopy_redirect import Redirect

_HOOK = Redirect(
    ["mooncake.engine"],
    "farcopy_mooncake",
    variable="FARCOPY_MOONCAKE",
    original="original",
    owner="Mooncake",
)
install, replace = _HOOK.install, _HOOK.replace
