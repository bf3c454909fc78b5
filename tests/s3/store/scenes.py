"""What the tests beside a store share."""

import threading
from dataclasses import dataclass
from pathlib import Path

import farcopy
import numpy as np
from scenarios.tools import PATIENCE

ROOT = Path(__file__).parents[3]
CLIENTS = ROOT / "tests/s3/clients"
KIB, MIB = 1 << 10, 1 << 20


class Store:
    """A bucket of the test's own, as botocore sees it."""

    def __init__(self, client, name):
        self.client, self.name = client, name
        client.create_bucket(Bucket=name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=bytes(data))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        return [o["Key"] for o in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def uploads(self, key):
        """MinIO lists the unfinished uploads of one key at a time."""
        return self.client.list_multipart_uploads(Bucket=self.name, Prefix=key).get("Uploads", [])

    def parts(self, key, upload):
        return self.client.list_parts(Bucket=self.name, Key=key, UploadId=upload).get("Parts", [])

    def empty(self):
        while keys := self.keys():
            self.client.delete_objects(
                Bucket=self.name, Delete={"Objects": [{"Key": k} for k in keys]}
            )


@dataclass
class Scene:
    agent: farcopy.Agent
    bucket: farcopy.Bucket

    def transfer(self, operation, blocks, **options):
        """Each block is a key, an offset in that object, and an array."""
        keys = dict.fromkeys(key for key, _, _ in blocks)
        self.regions = {key: self.agent.register_object(self.bucket, key) for key in keys}
        rows = [(offset, array.nbytes, self.regions[key].file) for key, offset, array in blocks]
        arrays = [array for _, _, array in blocks]
        return self.agent.create_transfer(
            operation, arrays, None, rows, remote_kind=farcopy.Kind.OBJECT, **options
        )

    def write(self, key, data, **options):
        assert self.transfer(farcopy.WRITE, [(key, 0, data)], **options).post().wait()

    def read(self, key, length, offset=0, **options):
        data = zeros(length)
        assert self.transfer(farcopy.READ, [(key, offset, data)], **options).post().wait()
        return data.tobytes()


def zeros(length):
    return np.zeros(length, np.uint8)


def recording(proxy):
    """Gives a list that gets the step and the key of each request."""
    seen = []

    def rule(request):
        seen.append((request.step, request.key))
        return request.forward()

    proxy.rule = rule
    return seen


class Hold:
    """A rule that keeps the requests of one step from the store until `release`."""

    def __init__(self, proxy, step):
        self._step, self._arrived, self._released = step, threading.Event(), threading.Event()
        proxy.rule = self

    def __call__(self, request):
        if request.step == self._step:
            self._arrived.set()
            self._released.wait(4 * PATIENCE)
        return request.forward()

    def reached(self):
        assert self._arrived.wait(PATIENCE)

    def release(self):
        self._released.set()
