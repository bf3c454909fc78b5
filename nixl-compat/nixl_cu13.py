"""Gives `import nixl_cu13` in a folder whose .pth files Python does not read, as on PYTHONPATH."""

import _farcopy_nixl_hook

_farcopy_nixl_hook.replace(__name__)
