import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file in `tmp_path`, and returns the file's path."""

    def write_content(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_content
