from farcopy_nixl import *  # noqa: F403
