import asyncio
import os
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry

from controller.files.watcher import FileWatcher, ReloadMetrics
from testkit.wait import wait_until


@asynccontextmanager
async def watch_file(path, registry=None):
    """Yield a queue that gets the file's value on each reload, or each new exception type."""
    reloads_queue = asyncio.Queue()

    failures = set()

    async def reload():
        try:
            reloads_queue.put_nowait(int(path.read_text()))
        except (ValueError, OSError) as error:
            if type(error) not in failures:
                failures.add(type(error))
                reloads_queue.put_nowait(type(error))
            raise

    metrics = ReloadMetrics(registry or CollectorRegistry())
    task = asyncio.create_task(FileWatcher("file", [path], reload, metrics, interval=0.01).run())
    try:
        async with asyncio.timeout(30):
            yield reloads_queue
    finally:
        task.cancel()


async def test_in_place_edit_with_same_size_and_mtime_reloads(tmp_path):
    path = tmp_path / "value"
    path.write_text("1")
    before = path.stat()
    async with watch_file(path) as reloads_queue:
        path.write_text("2")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert await reloads_queue.get() == 2


async def test_replacement_by_rename_reloads(tmp_path):
    path = tmp_path / "value"
    path.write_text("0")
    async with watch_file(path) as reloads_queue:
        for value in (1, 2, 3):
            (tmp_path / "next").write_text(str(value))
            (tmp_path / "next").rename(path)
            assert await reloads_queue.get() == value


async def test_kubelet_symlink_swap_reloads(tmp_path):
    def publish_version(value):
        (tmp_path / f"..{value}").mkdir()
        (tmp_path / f"..{value}" / "value").write_text(str(value))
        (tmp_path / "..data_tmp").symlink_to(f"..{value}")
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    publish_version(0)
    (tmp_path / "value").symlink_to("..data/value")
    async with watch_file(tmp_path / "value") as reloads_queue:
        for value in (1, 2):
            publish_version(value)
            assert await reloads_queue.get() == value


async def test_truncated_file_is_not_reloaded_before_writer_finishes(tmp_path):
    path = tmp_path / "value"
    path.write_text("1")
    async with watch_file(path) as reloads_queue:
        with path.open("w") as file:
            await asyncio.sleep(0.2)  # The slow writer under test.
            file.write("2")
        assert await reloads_queue.get() == 2


async def test_invalid_and_missing_files_are_reported_until_fixed(tmp_path, caplog):
    path = tmp_path / "value"
    path.write_text("1")
    registry = CollectorRegistry()

    def get_stale_gauge():
        return registry.get_sample_value("inferlane_file_stale", {"source": "file"})

    async with watch_file(path, registry) as reloads_queue:
        path.write_text("one")
        assert await reloads_queue.get() is ValueError
        assert get_stale_gauge() == 1
        assert "keeping the last good file: invalid literal" in caplog.text
        path.unlink()
        assert await reloads_queue.get() is FileNotFoundError
        path.write_text("2")
        assert await reloads_queue.get() == 2
        assert get_stale_gauge() == 0


async def test_failed_reload_is_retried_and_logged_once(tmp_path, background, caplog):
    path, registry = tmp_path / "value", CollectorRegistry()
    failures = [RecursionError(), OSError("busy"), OSError("busy")]

    async def reload():
        if failures:
            raise failures.pop(0)

    def get_reload_count(result):
        labels = {"source": "file", "result": result}
        return registry.get_sample_value("inferlane_file_reloads_total", labels)

    watcher = FileWatcher("file", [path], reload, ReloadMetrics(registry), interval=0.01)
    background.start(watcher.run())
    path.touch()
    await wait_until(lambda: get_reload_count("applied"), timeout=10)
    assert (get_reload_count("rejected"), caplog.text.count("busy"), watcher.problems) == (2, 1, [])
