from farcopy_nixl._bindings import *  # noqa: F403
