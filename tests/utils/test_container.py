"""Container memory limits, read from a simulated cgroup filesystem."""

import math

import polars as pl
import pytest

from whynext import InputError
from whynext.io.readers.events import read_events
from whynext.utils import container
from whynext.utils.memory import get_memory_limit_gigabytes


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    root = tmp_path / "cgroup"
    monkeypatch.setattr(container, "_CGROUP_ROOT", root)
    monkeypatch.setattr(container, "_MEMBERSHIP_FILE", root / "membership")

    def write_files(contents):
        for name, text in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"membership": "0::/", "memory.max": "max"}, math.inf),
        ({"membership": "0::/", "memory.max": 500}, 500),
        ({"membership": "0::/pod/app", "pod/memory.max": 500, "pod/app/memory.max": 900}, 500),
        ({"membership": "4:memory:/docker/abc\n0::/", "memory/memory.limit_in_bytes": 500}, 500),
        ({"membership": "4:memory:/job", "memory/job/memory.limit_in_bytes": 500}, 500),
    ],
)
def test_limit_is_the_lowest_of_the_cgroup_and_its_ancestors(write_cgroup_files, files, expected):
    write_cgroup_files(files)
    assert container.get_container_memory_limit() == expected


@pytest.mark.parametrize("file_name", ["events.csv", "events.parquet"])
def test_reader_and_fit_share_the_container_limit(write_cgroup_files, tmp_path, file_name):
    events = pl.select(session=pl.int_range(20_000) // 4, item=pl.int_range(20_000) % 7)
    events.write_csv(tmp_path / "events.csv")
    events.write_parquet(tmp_path / "events.parquet")
    write_cgroup_files({"memory.max": 10**9})
    assert len(read_events(tmp_path / file_name).frame) == len(events)

    write_cgroup_files({"memory.max": 500_000})
    assert get_memory_limit_gigabytes() == 0.0005
    with pytest.raises(InputError, match="does not fit in the memory"):
        read_events(tmp_path / file_name)
