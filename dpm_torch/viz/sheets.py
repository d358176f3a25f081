"""Contact sheets in TensorBoard."""

from collections.abc import Sequence

from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.io import encode_jpeg
from torchvision.utils import make_grid


def log_sheet(writer: SummaryWriter, tag: str, tiles: Sequence[Tensor], step: int) -> None:
    """Log (3, h, w) uint8 tiles as one JPEG. `add_image` writes PNG, which makes photos ten times as large."""
    sheet = make_grid(list(tiles), nrow=6, padding=0, pad_value=255)
    content = encode_jpeg(sheet, 80).numpy().tobytes()
    image = Summary.Image(height=sheet.shape[1], width=sheet.shape[2], colorspace=3, encoded_image_string=content)
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
