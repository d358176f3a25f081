"""Contact sheets in TensorBoard."""

import io
from collections.abc import Sequence

from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid


def log_sheet(writer: SummaryWriter, tag: str, tiles: Sequence[Tensor], step: int) -> None:
    """Log (3, h, w) uint8 tiles as one JPEG. `add_image` writes PNG, which makes photos ten times as large."""
    sheet = make_grid(list(tiles), nrow=6, padding=0, pad_value=255)
    to_pil_image(sheet).save(content := io.BytesIO(), "JPEG", quality=80)
    image = Summary.Image(
        height=sheet.shape[1], width=sheet.shape[2], colorspace=3, encoded_image_string=content.getvalue()
    )
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
