"""scripts/check-layers."""

import subprocess
import sys

import pytest
from command import ROOT

HEADERS = ["util/log.h", "core/peer.h", "backends/tcp/a.h", "backends/rdma/a.h"]
HEADERS += ["backends/storage/a.h", "backends/storage/gds/a.h"]


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("src/core/a.c", '#include "util/log.h"', True),
        ("src/util/a.c", '#include "core/peer.h"', False),
        ("src/util/a.c", '#include "../core/peer.h"', False),
        ("src/backends/tcp/a.c", '#include "backends/tcp/a.h"', True),
        ("src/backends/tcp/a.c", '#include "backends/rdma/a.h"', False),
        ("src/backends/storage/file/a.c", '#include "backends/storage/a.h"', True),
        ("src/backends/storage/file/a.c", '#include "backends/storage/gds/a.h"', False),
        ("src/backends/shm/a.c", "#include <farcopy/backend/loop.h>", True),
        ("src/backends/shm/a.c", '#include "util/log.h"', False),
        ("src/backends/storage/a.c", '#include "core/peer.h"', False),
        ("include/farcopy/backend/a.h", '#include "util/log.h"', False),
        ("src/memory/a.c", '#include "core/peer.h"', False),
        ("src/window/a.c", "#include <backends/tcp/a.h>", False),
        ("src/core/a.c", "return &far_tcp_backend;", False),
        ("src/core/a.c", 'strcmp(name, "rdma")', False),
        ("cli/a.c", '#include "core/peer.h"', False),
        ("python/src/a.c", '#include "util/log.h"', False),
        ("nixl-compat/a.py", "from farcopy._native import Agent", False),
    ],
)
def test_a_line_is_judged_by_its_layer(tmp_path, file, line, allowed):
    for name in [file, *(f"src/{header}" for header in HEADERS)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"\n{line}\n")
    command = [sys.executable, ROOT / "scripts/check-layers", file]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == (0 if allowed else 1), done.stderr
    assert done.stdout.startswith(f"{file}:2: ") != allowed
