"""A view that is deregistered while its pool stays."""

import farcopy
import numpy as np
import pytest
from others import Other, pattern


@pytest.mark.parametrize("paths", ["cma,ring", "tcp"])
def test_the_pool_serves_the_blocks_of_a_deregistered_view(paths):
    with farcopy.Agent(paths=paths) as agent, Other(paths=paths) as other:
        _, pool = other.share(agent, 8192)
        other("view = agent.register(memory[:4096])")
        peer = agent.add_peer(other("agent.metadata()"))
        memory = np.zeros(8192, np.uint8)
        regions = [agent.register(memory), agent.register(memory[:4096])]
        read = agent.create_transfer(farcopy.READ, [memory[:100]], peer, [(pool.address, 100)])
        other("view.deregister()")
        regions[1].deregister()
        read.post().wait()
        assert np.array_equal(memory[:100], pattern(8192)[:100])

        other("region.deregister()")
        with pytest.raises(farcopy.Error) as failure:
            read.post().wait()
        assert failure.value.status == farcopy.Status.STALE
