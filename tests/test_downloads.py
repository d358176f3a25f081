"""`dataset.download=true`, against a server of the test's own."""

import hashlib
import io
import shutil
import socket
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from commands import run, small_set, tiny

from dpm_torch import InputError
from dpm_torch.cli import train
from dpm_torch.data.downloads import SOURCES, Source, download


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes some files of `tmp_path` a data set's sources."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(name, *files):
        sources = [Source(f"http://127.0.0.1:{server.server_port}/{file}", checksum) for file, checksum in files]
        monkeypatch.setitem(SOURCES, name, sources)

    yield offer
    server.shutdown()
    server.server_close()


def tar(path, *names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    return path.name, f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"


def files(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def test_a_set_is_fetched_only_when_asked_for(tmp_path, serve):
    shutil.make_archive(tmp_path / "scenes", "zip", small_set(tmp_path, 4) / "photos")
    serve("scene15", ("scenes.zip", None))
    arguments = [own for own in tiny("scene") if not own.startswith("dataset")]
    arguments += ["task.parts=0", "dataset=scene15", "dataset.root=data/scenes"]
    with pytest.raises(SystemExit, match="no folder data/scenes"):
        run(train, tmp_path, *arguments)
    run(train, tmp_path, *arguments, "dataset.download=true")
    assert files(tmp_path / "data/scenes") == files(tmp_path / "photos")


def test_archives_merge_and_lose_their_wrappers_and_a_filled_folder_stays(tmp_path, serve):
    inner = "VOCdevkit/VOC2007"
    first, second = (
        tar(tmp_path / f"{n}.tar", f"{inner}/JPEGImages/{n}.jpg", f"{inner}/Annotations/{n}.xml") for n in "ab"
    )
    serve("pascal07", first, second)
    download("pascal07", tmp_path / "data/voc")
    (tmp_path / "data/voc/Annotations/b.xml").unlink()
    download("pascal07", tmp_path / "data/voc")
    assert files(tmp_path / "data") == ["voc/Annotations/a.xml", "voc/JPEGImages/a.jpg", "voc/JPEGImages/b.jpg"]

    (tmp_path / "TrainImages.txt").write_text("bar/a.jpg")
    serve("mit67", tar(tmp_path / "indoor.tar", "Images/bar/a.jpg"), ("TrainImages.txt", None))
    download("mit67", tmp_path / "mit")
    assert files(tmp_path / "mit") == ["Images/bar/a.jpg", "TrainImages.txt"]


@pytest.mark.parametrize(("fault", "message"), [("sum", "its md5 is not"), ("gone", "404"), ("escape", "outside")])
def test_a_failed_download_leaves_nothing(tmp_path, serve, fault, message):
    name, checksum = tar(tmp_path / "a.tar", "../../escaped" if fault == "escape" else "fine")
    serve("ethz", ("gone.tar" if fault == "gone" else name, "md5:0" if fault == "sum" else checksum))
    with pytest.raises(InputError, match=f"cannot download .*{message}"):
        download("ethz", tmp_path / "data/ethz")
    assert files(tmp_path) == ["a.tar"] and not list((tmp_path / "data").iterdir())


def test_a_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("dpm_torch.data.downloads._TIMEOUT_SECONDS", 0.2)
        monkeypatch.setitem(SOURCES, "ethz", [Source(f"http://127.0.0.1:{silent.getsockname()[1]}/a.tar")])
        with pytest.raises(InputError, match=r"cannot download .*timed out"):
            download("ethz", tmp_path / "ethz")
