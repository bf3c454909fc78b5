"""Gives `mooncake.engine` in a folder whose .pth files Python does not read, as on PYTHONPATH."""

import _farcopy_mooncake_hook

_farcopy_mooncake_hook.replace(__name__)
