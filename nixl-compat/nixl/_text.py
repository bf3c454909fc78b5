"""Names and messages, which NIXL takes as either str or bytes."""

Text = str | bytes | bytearray


def as_str(text: Text) -> str:
    if isinstance(text, str):
        return text
    return as_bytes(text).decode(errors="surrogateescape")


def as_bytes(text: Text) -> bytes:
    if isinstance(text, (bytes, bytearray)):
        return bytes(text)
    if isinstance(text, str):
        return text.encode(errors="surrogateescape")
    raise TypeError(f"expected str or bytes, not {type(text).__name__}")
