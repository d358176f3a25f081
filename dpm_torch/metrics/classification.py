"""Classification rates."""

from torch import Tensor


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """(K, K) counts: a row for each true class, a column for each predicted one."""
    return (truth * classes + predicted).bincount(minlength=classes**2).view(classes, classes)


def class_rates(confusion: Tensor) -> Tensor:
    """(K,): the share of each class's photos that are labelled rightly; NaN for a class that has none."""
    return confusion.diagonal().double() / confusion.sum(1)


def mean_class_accuracy(confusion: Tensor) -> float:
    """The mean rate of the classes that have photos, which is what Pandey and Lazebnik report."""
    return float(class_rates(confusion).nanmean())
