import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fxgraft.cache import store
from fxgraft.cache.store import Cache


@pytest.fixture
def cache(tmp_path):
    return Cache.of(tmp_path / "cache")


def test_an_entry_comes_back_under_its_kind_and_key_alone(cache):
    cache.put("a", "key", b"data")
    assert Cache.of(cache.folder).get("a", "key") == b"data"
    assert cache.get("a", "other") is None
    assert cache.get("b", "key") is None


def test_the_option_names_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXGRAFT_CACHE_DIR", str(tmp_path))
    assert Cache.of(True).folder == tmp_path
    assert Cache.of(False) is None
    with pytest.raises(TypeError, match="True, False or a folder"):
        Cache.of(3)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(cache, damage):
    cache.put("a", "key", b"data")
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert cache.get("a", "key") is None
    cache.put("a", "key", b"new")
    assert cache.get("a", "key") == b"new"


def test_an_entry_under_another_name_is_a_miss(cache):
    cache.put("a", "one", b"1")
    cache.put("a", "two", b"2")
    first, second = cache.entries()
    second.path.write_bytes(first.path.read_bytes())
    assert [cache.get("a", "one"), cache.get("a", "two")] in ([b"1", None], [None, b"2"])


@pytest.mark.parametrize(("user", "closed"), [(0, 0o022), (12345, 0o077)])
def test_only_roots_folder_is_open_to_readers(cache, monkeypatch, user, closed):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(store, "_is_trusted", lambda status: True)
    cache.put("a", "key", b"data")
    assert all(path.stat().st_mode & closed == 0 for path in [cache.folder, *cache.folder.rglob("*")])
    assert user or cache.entries()[0].path.stat().st_mode & 0o044 == 0o044 & ~umask()


def umask():
    os.umask(mask := os.umask(0o077))
    return mask


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_entry_of_roots_is_read_and_another_users_is_not(cache, monkeypatch):
    cache.put("a", "key", b"data")
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.get("a", "key") == b"data"
    os.chown(cache.entries()[0].path, 54321, -1)
    assert cache.get("a", "key") is None


def test_an_entry_that_others_can_write_is_a_miss(cache):
    cache.put("a", "key", b"data")
    cache.entries()[0].path.chmod(0o666)
    assert cache.get("a", "key") is None


def test_a_folder_that_cannot_be_made_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache.of(tmp_path / "file" / "cache")
    cache.put("a", "key", b"data")
    assert cache.get("a", "key") is None
    assert cache.entries() == []


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = Cache(tmp_path, max_bytes=2500)
    cache.put("a", "old", bytes(1000))
    cache.put("a", "used", bytes(1000))
    for entry in cache.entries():
        os.utime(entry.path, (1, 1))
    cache.get("a", "used")
    cache.put("a", "new", bytes(1000))
    assert [key for key in ("old", "used", "new") if cache.get("a", key)] == ["used", "new"]


def test_readers_see_only_whole_entries(cache):
    def work(number):
        cache.put("a", "key", bytes([number]) * 100_000)
        return cache.get("a", "key")

    with ThreadPoolExecutor(4) as pool:
        assert all(len(set(data)) == 1 and len(data) == 100_000 for data in pool.map(work, range(40)))


def test_clearing_leaves_other_files(cache):
    cache.put("a", "key", b"data")
    (cache.folder / "a" / "notes.txt").touch()
    assert cache.clear() == 1
    assert [path.name for path in (cache.folder / "a").iterdir()] == ["notes.txt"]
