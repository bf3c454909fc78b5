from farcopy_nixl.logging import *  # noqa: F403
