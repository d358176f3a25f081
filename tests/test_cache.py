import os
from concurrent.futures import ThreadPoolExecutor

import torch

from dpm_torch.cache import Cache, digest


def entry(number):
    return {"values": torch.full((2500,), float(number))}


def fill(cache, numbers):
    """Returns those that had to be computed. Each takes 10 kB."""
    computed = []
    for number in numbers:
        found = cache.get("pyramids", digest(number), lambda number=number: computed.append(number) or entry(number))
        torch.testing.assert_close(found, entry(number))
    return computed


def entries(folder):
    return list(folder.glob("pyramids/*/*"))


def test_one_changed_bit_is_noticed(tmp_path):
    fill(Cache(tmp_path, 1e6), [1])
    [path] = entries(tmp_path)
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    assert fill(Cache(tmp_path, 1e6), [1, 1]) == [1]


def test_a_set_beyond_the_limit_keeps_its_first_entries_and_a_later_run_replaces_them(tmp_path):
    cache = Cache(tmp_path, 200_000)
    assert len(fill(cache, range(40))) == 40
    again = fill(cache, range(40))
    assert again == list(range(again[0], 40)) and 15 <= again[0] < 20

    (mine := entries(tmp_path)[0].with_name("notes.txt")).write_text("mine")
    for path in entries(tmp_path):
        os.utime(path, (0, 0))
    later = Cache(tmp_path, 200_000)
    assert fill(later, [0, *range(100, 115), 0, *range(100, 115)]) == list(range(100, 115))
    assert mine.exists() and sum(path.stat().st_size for path in entries(tmp_path)) <= 200_004


def test_a_limit_of_zero_writes_nothing(tmp_path):
    assert fill(Cache(tmp_path, 0), [1, 1]) == [1, 1] and not list(tmp_path.iterdir())


def test_runs_that_evict_each_others_entries_all_read_right_values(tmp_path):
    def one_run(start):
        return sum(len(fill(Cache(tmp_path, 100_000), range(start + n, start + n + 12))) for n in range(15))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(one_run, [0, 0, 5, 9]))
    assert not list(tmp_path.rglob("*.tmp"))
