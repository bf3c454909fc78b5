from farcopy_nixl._utils import *  # noqa: F403
