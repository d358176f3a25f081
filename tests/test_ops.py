import numpy as np
import pytest
import slow
import torch
from models import random_image

from dpm_torch import ops
from dpm_torch.ops.histograms import hog_of_pixels


@pytest.mark.parametrize(
    ("size", "cell_size"), [((40, 48), 8), ((36, 43), 8), ((22, 19), 4), ((9, 11), 2), ((27, 33), 5)]
)
def test_hog_matches_its_definition(size, cell_size, device):
    image = random_image(*size)
    found = ops.hog(image[None].to(device), cell_size)[0].cpu()
    np.testing.assert_allclose(found, slow.hog(image.numpy(), (cell_size, cell_size)), atol=1e-5)


def test_hog_with_fractional_cells_matches_its_definition():
    image, cell = random_image(41, 53), (41 / 6, 53 / 7)
    np.testing.assert_allclose(hog_of_pixels(image[None].float(), cell)[0], slow.hog(image.numpy(), cell), atol=1e-5)


def test_hog_breaks_ties_as_defined():
    image = torch.randint(3, (3, 32, 32), dtype=torch.uint8)  # vertical gradients and equal channels abound
    np.testing.assert_allclose(ops.hog(image[None], 4)[0], slow.hog(image.numpy(), (4, 4)), atol=1e-5)


def test_hog_is_the_same_for_floats_batches_strides_and_grey():
    images = torch.stack([random_image(), random_image()])
    expected = torch.cat([ops.hog(image[None]) for image in images])
    for variant in images, images / 255, images.double() / 255, images.contiguous(memory_format=torch.channels_last):
        torch.testing.assert_close(ops.hog(variant), expected)
    torch.testing.assert_close(ops.hog(images[:, :1]), ops.hog(images[:, :1].expand(-1, 3, -1, -1)))


def test_hog_of_a_mirrored_image_is_the_mirrored_hog():
    image = torch.rand(1, 3, 48, 64)  # no gradient is exactly vertical
    torch.testing.assert_close(ops.hog(image.flip(-1)), ops.mirror_hog(ops.hog(image)), atol=1e-5, rtol=0)


def test_hog_border_adds_a_ring_and_changes_nothing_else():
    image = random_image()[None]
    whole = ops.hog(image, keep_border=True)
    torch.testing.assert_close(whole[..., 1:-1, 1:-1], ops.hog(image))
    assert whole[..., 0, :].sum(1).min() > 0


def test_hog_passes_finite_gradients_through_flat_regions():
    images = (random_image()[None] / 255).clamp(max=0.4).requires_grad_()
    [gradient] = torch.autograd.grad(ops.hog(images).sum(), images)
    assert gradient.isfinite().all() and gradient.abs().sum() > 0


def test_hog_of_blank_and_tiny_images():
    assert ops.hog(torch.full((1, 3, 40, 40), 0.5)).eq(0).all()
    assert ops.hog(torch.zeros(1, 3, 2, 40)).shape == (1, 31, 0, 3)


@pytest.mark.parametrize("images", [torch.zeros(3, 40, 40), torch.zeros(1, 3, 40, 40, dtype=torch.int32)])
def test_hog_refuses_other_shapes_and_types(images):
    with pytest.raises(ValueError, match="images must"):
        ops.hog(images)


@pytest.mark.parametrize("size", [(6, 5), (9, 7), (12, 20), (1, 1)])
def test_shrinking_averages_areas(size, device):
    images = torch.rand(2, 3, 12, 20, device=device)
    fine = images.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    torch.testing.assert_close(ops.resize(images, size), torch.nn.functional.avg_pool2d(fine, (12, 20)))


def test_enlarging_is_bilinear():
    images = torch.rand(1, 3, 5, 7)
    expected = torch.nn.functional.interpolate(images, (13, 14), mode="bilinear")
    torch.testing.assert_close(ops.resize(images, (13, 14)), expected)


@pytest.mark.parametrize("radius", [0, 1, 4, 9])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_distance_transform_matches_its_definition(radius, stride, device):
    responses, deformations = torch.randn(2, 3, 7, 10), torch.randn(3, 4) * 0.1
    phases = torch.randint(stride, (3, 2))
    found = ops.distance_transform(
        responses.to(device), deformations.to(device), radius, stride=stride, phases=phases.to(device)
    ).cpu()
    for image in range(2):
        for f, (y, x) in enumerate(phases.tolist()):
            whole = slow.distance_transform(responses[image, f].numpy(), deformations[f].tolist(), radius)
            expected = whole[y::stride, x::stride]
            np.testing.assert_allclose(found[image, f, : len(expected), : expected.shape[1]], expected, atol=1e-5)


def test_displacements_explain_the_transformed_scores(device):
    responses, deformations = torch.randn(3, 8, 9, device=device), torch.randn(3, 4, device=device) * 0.1
    maps, y, x = torch.cartesian_prod(*(torch.arange(side, device=device) for side in responses.shape)).T
    moves = ops.best_displacements(responses, deformations, maps, torch.stack([y, x], 1), 3)
    scores = responses[maps, y - moves[:, 0], x - moves[:, 1]]
    scores += (ops.deformation_features(moves) * deformations[maps]).sum(1)
    torch.testing.assert_close(scores, ops.distance_transform(responses[None], deformations, 3).flatten())


@pytest.mark.parametrize("count", [0, 1, 40, 900])
def test_nms_matches_its_definition(count, device):
    corners = torch.randint(60, (count, 2))  # a coarse grid, so that overlaps of exactly a half occur
    boxes, scores = torch.cat([corners, corners + torch.randint(1, 12, (count, 2))], 1).float(), torch.rand(count)
    assert ops.nms(boxes.to(device), scores.to(device)).tolist() == slow.nms(boxes.tolist(), scores.tolist(), 0.5)


def test_clipping():
    boxes = torch.tensor([[-5.0, 2, 50, 45], [60, 0, 70, 10]])
    assert ops.clip_boxes(boxes, torch.tensor([30, 40])).tolist() == [[0, 2, 40, 30], [40, 0, 40, 10]]
