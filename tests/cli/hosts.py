"""Two hosts that are network namespaces, joined by a link from 10.78.0.1 to 10.78.0.2."""

import contextlib
import subprocess

import pytest
from command import FARCOPY, PATIENCE, environment


class Host:
    def __init__(self, stack, entering):
        self.stack = stack
        waits = ["sh", "-c", "echo; exec cat"]
        holder = self.hold([*entering, *waits], stdin=subprocess.PIPE)
        if not holder.stdout.readline():
            pytest.skip("cannot make a network namespace")
        self.pid = holder.pid
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        self.shell("ip link set lo up")

    def hold(self, command, **keywords):
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **keywords)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def shell(self, line):
        subprocess.run([*self.enter, "sh", "-ec", line], check=True, timeout=PATIENCE)

    @staticmethod
    def environment(variables):
        settings = {"FARCOPY_INTERFACES": "", "FARCOPY_TOKEN": "a secret", **variables}
        return environment(**settings)

    def start(self, *arguments, **variables):
        return self.hold([*self.enter, FARCOPY, *arguments], env=self.environment(variables))

    def run(self, *arguments, code=0, **variables):
        done = subprocess.run(
            [*self.enter, FARCOPY, *arguments],
            env=self.environment(variables),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done


def join(near, far, number):
    near.shell(f"ip link add eth{number} type veth peer name eth{number} netns {far.pid}")
    for end, host in enumerate((near, far), 1):
        host.shell(f"ip address add 10.78.{number}.{end}/24 dev eth{number}")
        host.shell(f"ip link set eth{number} up")


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        near = Host(stack, ["unshare", "--map-root-user", "--net"])
        far = Host(stack, [*near.enter, "unshare", "--net"])
        join(near, far, 0)
        yield near, far
