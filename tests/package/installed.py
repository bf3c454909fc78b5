"""An installed farcopy, and the tools with which a stranger builds against it."""

import json
import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"))
OUTSIDE = ROOT / "tests/package/outside"


def run(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if "FARCOPY_" not in name}
    token = os.environ["FARCOPY_TOKEN"]
    done = subprocess.run(
        command,
        env={**inherited, "FARCOPY_INTERFACES": "lo", "FARCOPY_TOKEN": token, **variables},
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed_by(binary):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", binary))


class Installed:
    """Is moved after it is installed, so that a path which was written into a file fails."""

    def __init__(self, build, folder):
        run("cmake", "--install", build, "--prefix", folder / "first")
        self.prefix = (folder / "first").rename(folder / "moved")
        self.libraries = next(self.prefix.glob("**/libfarcopy.so")).parent

    def paths(self, **variables):
        lines = run(self.prefix / "bin/farcopy", "info", "--json", **variables).splitlines()
        return {row["path"]: row for row in map(json.loads, lines)}

    def pkg_config(self, *flags):
        search = self.libraries / "pkgconfig"
        return run("pkg-config", *flags, "farcopy", PKG_CONFIG_PATH=search).split()

    def compile(self, program, *libraries):
        run("cc", OUTSIDE / "program.c", "-o", program, *self.pkg_config("--cflags"), *libraries)
        return program

    def cmake(self, source, folder, *flags):
        run("cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={self.prefix}", *flags)
        run("cmake", "--build", folder)
        return folder

    def transfer(self, program, **variables):
        """Checks that the program has the command's paths, and gives the one that it took."""
        output = run(program, LD_LIBRARY_PATH=self.libraries, **variables)
        assert re.findall(r"has (\w+)", output) == list(self.paths(**variables))
        return re.search(r"took (\w+)", output)[1]
