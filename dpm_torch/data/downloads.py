"""The public data sets, from their authors' addresses."""

import hashlib
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from dpm_torch.errors import InputError, require
from dpm_torch.progress import progress

_TIMEOUT_SECONDS = 30  # without a byte from the server
_CHUNK_BYTES = 1_000_000


class Source(NamedTuple):
    """An archive or a list."""

    url: str
    checksum: str | None = None  # as `algorithm:digest`


_PASCAL = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007"
_VOC = [
    Source(f"{_PASCAL}/VOCtrainval_06-Nov-2007.tar", "md5:c52e279531787c972589f7e41ab4ae64"),
    Source(f"{_PASCAL}/VOCtest_06-Nov-2007.tar", "md5:b6e924de25625d8de591ea690078ad9f"),
]
_ETHZ = "https://ethz.ch/content/dam/ethz/special-interest/itet/cvl/vision-dam/datasets/Dataset-information"
_SCENES = "http://www-cvr.ai.uiuc.edu/ponce_grp/data/scene_categories"

SOURCES: dict[str, Sequence[Source]] = {
    "pascal07": _VOC,
    "pascal07_6x2": _VOC,
    "pascal07_all": _VOC,
    "mit67": [
        Source("http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar"),
        *(Source(f"https://web.mit.edu/torralba/www/{split}Images.txt") for split in ("Train", "Test")),
    ],
    "scene15": [Source(f"{_SCENES}/scene_categories.zip", "md5:58828019197b2ad0a7efb472e7a85c2a")],
    "ethz": [Source(f"{_ETHZ}/ethz_shape_classes_v12.tgz", "sha1:ae9b8fad2d170e098e5126ea9181d0843505a84b")],
    "pennfudan": [Source("https://www.cis.upenn.edu/~jshi/ped_html/PennFudanPed.zip")],
}


def download(name: str, root: Path) -> None:
    """Fill `root` with a data set, unless it holds anything. It appears whole, or not at all."""
    if root.is_dir() and any(root.iterdir()):
        return
    require(name in SOURCES, f"dataset={name} has no known address. These have one: {', '.join(SOURCES)}")
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=root.parent) as draft:
        (folder := Path(draft, "data")).mkdir()
        for url, checksum in SOURCES[name]:
            path = Path(draft, url.rpartition("/")[2])
            try:
                _fetch(url, path)
                _unpack(path, checksum, folder)
            except (OSError, HTTPException, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
                raise InputError(f"cannot download {url}: {error}") from error
        while len(inner := [own for own in folder.iterdir() if own.name != "__MACOSX"]) == 1 and inner[0].is_dir():
            folder = inner[0]  # archives wrap their content in folders
        if root.exists():
            root.rmdir()
        folder.replace(root)


def _fetch(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "dpm_torch"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        chunks = iter(lambda: response.read(_CHUNK_BYTES), b"")
        file.writelines(progress(chunks, path.name, -(-size // _CHUNK_BYTES) or None, "MB"))
        require(file.tell() >= size, f"it ended after {file.tell():,} of {size:,} bytes")


def _unpack(path: Path, checksum: str | None, folder: Path) -> None:
    if checksum:
        algorithm, expected = checksum.split(":")
        with path.open("rb") as file:
            require(hashlib.file_digest(file, algorithm).hexdigest() == expected, f"its {algorithm} is not {expected}")
    if path.suffix == ".txt":
        path.replace(folder / path.name)
    else:  # the filter keeps a tar file from writing outside the folder
        shutil.unpack_archive(path, folder, filter=None if path.suffix == ".zip" else "data")
        path.unlink()
