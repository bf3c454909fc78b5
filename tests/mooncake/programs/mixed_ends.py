"""An engine of farcopy's and one of Mooncake's own each try a write to the other."""

import logging
import sys

from engine_tools import SIZE, Apart, Side

if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout)
    near, far = Side(1), Apart(2, variables={"FARCOPY_MOONCAKE": "original"})
    before = near.bytes(), far.bytes()
    assert near.write(far, (0, SIZE)) == -1
    assert far.transfer("transfer_sync_write", near.session, far.base, near.base, SIZE) == -1
    assert (near.bytes(), far.bytes()) == before
