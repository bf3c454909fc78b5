"""Names and messages, which NIXL takes as either str or bytes."""

Text = str | bytes | bytearray


def as_str(text: Text) -> str:
    if isinstance(text, str):
        return text
    return as_bytes(text).decode(errors="surrogateescape")


def as_bytes(text: Text) -> bytes:
    if isinstance(text, bytes):
        return text
    if isinstance(text, str):
        return text.encode("utf-8", "surrogateescape")
    if isinstance(text, bytearray):
        return bytes(text)
    raise TypeError(f"expected str or bytes, not {type(text).__name__}")
