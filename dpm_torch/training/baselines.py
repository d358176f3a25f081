"""Fitting what the scene baselines need: kernel SVMs, a linear probe and k-means, all from scikit-learn."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import Tensor, nn

from dpm_torch.models.kernel_svm import KernelSVM, kernel_matrix
from dpm_torch.models.scene import linear_probe

_PROBE_COST, _PROBE_SCALE = 0.1, 2.0  # the scale sets its weight against the DPM


def fit_kernel_svm(descriptors: Tensor, labels: Tensor, cost: float, sharpness: float | None) -> KernelSVM:
    """One-vs-all SVMs on (n, D) descriptors.

    If `sharpness` is None the kernel is the histogram intersection. Otherwise it is Gaussian on standardised
    descriptors, with gamma = `sharpness` over their mean squared distance.
    """
    scales, gamma = torch.ones_like(descriptors[0]), None
    if sharpness is not None:
        deviations = descriptors.std(0, correction=0)
        scales = 1 / deviations.clamp(min=0.01 * float(deviations.mean()) + 1e-6)
        descriptors, gamma = descriptors * scales, sharpness / (2 * len(scales))
    gram = kernel_matrix(descriptors, descriptors, gamma).cpu().double().numpy()
    classes = int(labels.max()) + 1
    coefficients, offsets = np.zeros((len(labels), classes)), np.zeros(classes)
    for label in range(classes):
        svm = SVC(C=cost, kernel="precomputed").fit(gram, (labels == label).cpu().numpy())
        coefficients[svm.support_, label], offsets[label] = svm.dual_coef_[0], svm.intercept_[0]
    used = np.flatnonzero(coefficients.any(1))
    fitted = descriptors.new_tensor(coefficients[used]), descriptors.new_tensor(offsets)
    return KernelSVM(scales, descriptors[used], *fitted, gamma)


def fit_probe(descriptors: Tensor, labels: Tensor) -> nn.Linear:
    """Multinomial logistic regression on standardised (n, D) descriptors."""
    mean, deviations = descriptors.mean(0), descriptors.std(0, correction=0).clamp(min=1e-3)
    fitted = LogisticRegression(C=_PROBE_COST, max_iter=1000, class_weight="balanced")
    fitted.fit(((descriptors - mean) / deviations).cpu().double().numpy(), labels.cpu().numpy())
    weights, offsets = descriptors.new_tensor(fitted.coef_) / deviations, descriptors.new_tensor(fitted.intercept_)
    if len(weights) == 1:  # two classes share one row
        weights, offsets = torch.cat([-weights, weights]) / 2, torch.cat([-offsets, offsets]) / 2
    return linear_probe(weights * _PROBE_SCALE, (offsets - weights @ mean) * _PROBE_SCALE)


def k_means(points: Tensor, count: int, seed: int, restarts: int = 1) -> tuple[Tensor, Tensor]:
    """The centres of at most `count` clusters of (n, D) points, and each point's cluster. No cluster is empty."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # too few distinct points: the spare clusters are dropped
        fitted = KMeans(min(count, len(points)), n_init=restarts, max_iter=30, random_state=seed).fit(
            points.cpu().numpy()
        )
    used, clusters = np.unique(fitted.labels_, return_inverse=True)
    return points.new_tensor(fitted.cluster_centers_[used]), torch.from_numpy(clusters)
