from farcopy_mooncake import *  # noqa: F403
