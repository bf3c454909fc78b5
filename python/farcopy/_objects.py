"""Buckets of an object store, and where their credentials come from."""

import contextlib
import os
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._errors import InvalidError

if TYPE_CHECKING:
    import socket

# A zero byte and a far_credentials. The library refuses a text that fills its field.
_ANSWER = struct.Struct("=x256s256s8192sQ")

# botocore renews its credentials well before they expire, so they are good for this many seconds.
_BOTOCORE_LIFETIME = 120.0

# These two send a request to a cloud's metadata address.
_METADATA_PROVIDERS = ("iam-role", "container-role")


class Credentials(NamedTuple):
    """`lifetime` is how many more seconds they are good. None means until they are refused."""

    access_key: str
    secret_key: str
    session_token: str | None = None
    lifetime: float | None = None

    def __repr__(self) -> str:
        return f"<farcopy.Credentials of {self.access_key!r}>"


def _answer_of(fetch: Callable[[], Credentials]) -> bytes:
    try:
        access_key, secret_key, token, lifetime = Credentials(*fetch())
        texts = [
            text.replace("\0", "\n").encode() for text in (access_key, secret_key, token or "")
        ]
        return _ANSWER.pack(
            *texts, 0 if lifetime is None else max(1, int(min(lifetime, 1e9) * 1e9))
        )
    except BaseException as error:  # Its text may hold a secret.
        return f"the callback raised {type(error).__name__}".encode()


def _serve(channel: "socket.socket", fetch: Callable[[], Credentials]) -> None:
    """Answers the library's thread, until that lets go of the bucket."""
    with channel, contextlib.suppress(OSError):
        while channel.recv(1):
            channel.send(_answer_of(fetch))


def _botocore_session() -> Any:
    try:
        import botocore.session
    except ImportError:
        return None
    return botocore.session.Session()


class _Chain:
    """botocore's chain of providers, as a callback."""

    def __init__(self, instance_metadata: bool) -> None:
        self._left_out = () if instance_metadata else _METADATA_PROVIDERS
        self._found: Any = None

    def __call__(self) -> Credentials:
        # Keys that cannot renew themselves are asked for again only once they have been refused.
        if not hasattr(self._found, "refresh_needed"):
            chain = _botocore_session().get_component("credential_provider")
            for name in self._left_out:
                chain.remove(name)
            self._found = chain.load_credentials()
        if not self._found:
            return Credentials("", "")
        keys = self._found.get_frozen_credentials()
        lifetime = _BOTOCORE_LIFETIME if hasattr(self._found, "refresh_needed") else None
        return Credentials(keys.access_key, keys.secret_key, keys.token, lifetime)


def _region_of_profile() -> str | None:
    session = _botocore_session()
    try:
        return session and session.get_config_variable("region")
    except Exception as error:  # The text of a parser's error may hold a line with a secret.
        raise InvalidError(f"botocore cannot read AWS's profile: {type(error).__name__}") from None


class Bucket:
    """A bucket in S3 or in a store like it, for any number of agents. It reaches nothing yet.

    What is not given comes from AWS's variables, and then from botocore if that is installed.
    `credentials` is called on a thread of its own, whenever new ones are needed. botocore asks a
    cloud's metadata service only with `instance_metadata`, or AWS_EC2_METADATA_DISABLED=false.
    """

    def __init__(
        self,
        name: str,
        *,
        endpoint: str | None = None,
        region: str | None = None,
        access_key: str | None = None,
        secret_key: str | None = None,
        session_token: str | None = None,
        credentials: Callable[[], Credentials] | None = None,
        instance_metadata: bool = False,
        virtual_addressing: bool | None = None,
        ca_bundle: "str | os.PathLike[str] | None" = None,
    ) -> None:
        if credentials is not None and not callable(credentials):
            raise TypeError("credentials must be a function that returns farcopy.Credentials")
        keys = (access_key, secret_key, session_token)
        known = credentials or any(keys) or os.environ.get("AWS_ACCESS_KEY_ID")
        instance_metadata |= os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
        if not known and _botocore_session():
            credentials = _Chain(instance_metadata)
        elif not known and instance_metadata:
            raise InvalidError("credentials from instance metadata need botocore")
        region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        place = (
            name,
            endpoint,
            region or _region_of_profile(),
            ca_bundle and os.fsdecode(ca_bundle),
        )
        self.name = name
        if not credentials:
            self._capsule = _native._create_bucket(*place, *keys, virtual_addressing, None)
            return

        import socket  # slow to import, and few programs come here

        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setblocking(True)
        theirs.setblocking(True)
        arguments = (ours, credentials)
        threading.Thread(target=_serve, args=arguments, name="farcopy-keys", daemon=True).start()
        with theirs:
            self._capsule = _native._create_bucket(
                *place, *keys, virtual_addressing, theirs.fileno()
            )

    def __repr__(self) -> str:
        return f"<farcopy.Bucket {self.name!r}>"
