"""The rows of YOLO's label files, as Ultralytics defines them.

After its class a row has a box (`x y width height`), a box and keypoints, or a polygon. A model's output adds its
confidence, a track's number, or both. Only a whole set's rows show which is meant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpm_torch.data.samples import Box
from dpm_torch.errors import InputError, require

Values = tuple[float, ...]  # those after the class

_SLACK = 0.02  # of the photo: how far a box may leave it, and a keypoint its box
_MOST = 0.8  # of the rows


class Row(NamedTuple):
    """One object."""

    box: Box  # in shares of the photo
    score: float | None
    model_labelled: bool


@dataclass(frozen=True)
class RowFormat:
    """How a set's rows are to be read."""

    keypoint_values: int = 0
    six_are_tracks: bool = False  # six values are a box, a confidence and a track, and not a triangle

    @staticmethod
    def of(rows: Sequence[Values], keypoint_shape: Sequence[int] | None, has_polygons: bool) -> "RowFormat":
        """From all of a set's rows, and what its `data.yaml` says: `kpt_shape`, and whether the task has polygons."""
        if keypoint_shape:
            return RowFormat(keypoint_shape[0] * keypoint_shape[1], six_are_tracks=True)
        if has_polygons:
            return RowFormat()
        long_rows = [values for values in rows if len(values) > 5]
        lengths = {len(values) for values in long_rows}
        if lengths == {6} and all(_is_track(values[5]) and _is_box(values) for values in long_rows):
            return RowFormat(six_are_tracks=True)
        if len(lengths) == 1 and all(map(_has_visibility_flags, long_rows)):
            return RowFormat(len(long_rows[0]) - 4)
        if lengths and max(lengths) - min(lengths) <= 1:  # not every row of a tracker's has a track
            require(
                sum(map(_looks_like_pose, long_rows)) < _MOST * len(long_rows),
                f"its rows of {1 + max(lengths)} values could be keypoints or polygons. "
                "Decide in data.yaml, with kpt_shape: [keypoints, 2 or 3], or with task: segment",
            )
        return RowFormat()

    def read(self, values: Values) -> Row:
        require(len(values) >= 4, "it is not 'class x y width height'")
        if len(values) <= 5 or (len(values) == 6 and self.six_are_tracks and self.keypoint_values != 2):
            box, extras = _centred(values), values[4:]
        elif self.keypoint_values:
            box, extras = _centred(values), values[4 + self.keypoint_values :]
            if len(values) < 4 + self.keypoint_values or len(extras) > 2:
                raise InputError(f"it does not have a box and the {self.keypoint_values} values of kpt_shape")
        else:
            has_two_extras = len(values) % 2 == 0 and values[-1] > 1 and _is_track(values[-1])
            end = len(values) - (2 if has_two_extras else len(values) % 2)
            xs, ys, extras = values[:end:2], values[1:end:2], values[end:]
            box = min(xs), min(ys), max(xs), max(ys)
        has_confidence = len(extras) == 2 or (len(extras) == 1 and not _is_track(extras[0]))
        return Row(box, extras[0] if has_confidence else None, bool(extras))


def _centred(values: Values) -> Box:
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _is_track(value: float) -> bool:
    return value >= 1 and value.is_integer()


def _is_box(values: Values) -> bool:
    return all(-_SLACK <= corner <= 1 + _SLACK for corner in _centred(values))


def _has_visibility_flags(values: Values) -> bool:
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _looks_like_pose(values: Values) -> bool:
    """Whether the first four values make a box whose further points lie within it, and around its middle.

    A polygon's first corner seldom lies among its others.
    """
    x1, y1, x2, y2 = _centred(values)
    for step in 2, 3:
        points = [(x, y) for x, y in zip(values[4::step], values[5::step], strict=False) if (x, y) != (0, 0)]
        inside = [(x, y) for x, y in points if x1 - _SLACK <= x <= x2 + _SLACK and y1 - _SLACK <= y <= y2 + _SLACK]
        if _is_box(values) and len(inside) >= max(len(points) - 1, 2):
            xs, ys = zip(*inside, strict=True)
            if min(xs) < values[0] < max(xs) and min(ys) < values[1] < max(ys):
                return True
    return False
