"""rdma-core's own programs, which know nothing of farcopy, run on the stand-in for cards."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

WITH_CARDS = Path(os.environ["FARCOPY_BUILD"]) / "card" / "with-cards"
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ibv_rc_pingpong"), reason="it needs ibverbs-utils"),
    pytest.mark.skipif(not WITH_CARDS.exists(), reason="farcopy was built without verbs.h"),
]

# The client starts once the server listens.
PING_PONG = """
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
ibv_rc_pingpong -d {0}0 "$@" &
until ss -Hltn | grep -q .; do kill -0 $!; sleep 0.01; done
ibv_rc_pingpong -d {0}1 "$@" 127.0.0.1
wait $!
"""


def run(*command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_devinfo_shows_the_ports_and_gids():
    shown = run(WITH_CARDS, "cards=3", "ibv_devinfo", "-v")
    assert shown.count("PORT_ACTIVE (4)") == 3
    assert "::ffff:10.0.0.3, RoCE v2" in shown


@pytest.mark.parametrize(
    ("profile", "prefix", "flags"),
    [
        ("mlx5", "mlx5_", "-g 3"),
        ("mlx5_ib", "mlx5_", "--events"),
        ("bnxt_re", "bnxt_re", "-g 3 --events"),
        ("ionic", "ionic_", "-g 1 --events"),
    ],
)
def test_ping_pong(profile, prefix, flags):
    if subprocess.run([*ISOLATED, "true"], check=False).returncode != 0:
        pytest.skip("it needs a network namespace")
    script = ["sh", "-ec", PING_PONG.format(prefix), "sh", *flags.split()]
    shown = run(*ISOLATED, WITH_CARDS, f"profile={profile}", *script, "-c", "-n50", "-s200000")
    assert shown.count("50 iters") == 2
    assert "invalid data" not in shown
