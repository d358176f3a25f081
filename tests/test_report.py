"""`report.html`, in a real browser."""

import shutil

import pytest
import torch
from conftest import unavailable
from models import random_dpm
from PIL import Image
from playwright.sync_api import sync_playwright

from dpm_torch.data.writers import Detections, run_lengths
from dpm_torch.ops.masks import CroppedMasks
from dpm_torch.storage.run_folder import RunFolder
from dpm_torch.tasks.output import Output
from dpm_torch.viz.detections import draw_detections
from dpm_torch.viz.report import Findings

NAMES = ["<script>document.title='run'</script>", "=1+1", '"><img src=x onerror="document.title=1">']


def photo(path, number):
    found = {"boxes": torch.tensor([[10.0, 5, 50, 35]]), "scores": torch.tensor([number / 100])}
    found |= {"labels": torch.tensor([number % 3]), "wrong": torch.tensor([number % 1000 == 0])}
    return Detections(path, f"{NAMES[2]}/{number}.jpg", (40, 80), found)


def test_a_report_of_5000_photos_is_small_whole_and_inert(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        unavailable("needs Chromium or Chrome on the PATH")
    Image.new("RGB", (80, 40), "teal").save(tmp_path / "a.jpg")
    dpm, photos = random_dpm(), [photo(tmp_path / "a.jpg", number) for number in range(5000)]
    dpm.classes = NAMES
    Output(RunFolder(tmp_path), [], {"ap": 0.5}, NAMES, Findings("Boxes", NAMES, photos)).finish(NAMES[0], dpm)
    assert (tmp_path / "report.html").stat().st_size < 1e6

    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.title() == NAMES[0] and page.locator("h2").all_inner_texts() == NAMES
        assert page.locator("dd").inner_text() == "50.0%" and page.locator("script").count() == 0
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 3 * 33 + 5
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        galleries = page.locator("section").first.locator(".gallery").all()
        captions = [own.locator("b").first.inner_text() for own in galleries]
        assert captions == ["49.98", "0.00, wrong", "30.00, wrong"]


def test_masks_and_boxes_are_drawn_where_they_lie_in_a_large_photo(tmp_path):
    Image.new("RGB", (1600, 800)).save(tmp_path / "a.png")
    mask = CroppedMasks((800, 1600), [(400, 800)], [torch.ones(200, 400, dtype=torch.bool)])
    found = {"boxes": torch.tensor([[400.0, 200, 1200, 600]]), "parts": torch.full((1, 2, 4), torch.nan)}
    picture = draw_detections(Detections(tmp_path / "a.png", "a", (800, 1600), found, run_lengths(mask)), [0], 200)
    assert picture.size == (200, 100) and picture.getbbox() == (50, 25, 150, 75)
    assert picture.getpixel((120, 60))[0] == pytest.approx(110, abs=2) and picture.getpixel((70, 60)) == (0, 0, 0)
