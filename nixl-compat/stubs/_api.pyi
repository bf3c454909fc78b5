from farcopy_nixl._api import *  # noqa: F403
