"""Text that is not plain leaves the command's JSON whole."""

from command import rows


def test_stray_bytes_and_newlines_stay_text(tmp_path):
    folder = tmp_path / "é\n\udcff\u2028"
    folder.mkdir()
    options = rows("info", "--options", FARCOPY_RUNTIME_DIR=str(folder))
    assert f"{tmp_path}/é\n\\xff\\xe2\\x80\\xa8" in [row["value"] for row in options]
