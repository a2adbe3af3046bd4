"""The originals' transforms, which hand float32 tensors from the workers to the main process."""

from PIL import Image
from torch import Tensor
from torchvision.transforms import functional as TF


def adm_crop(image: Image.Image, size: int) -> Image.Image:
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    factor = size / min(image.size)
    width, height = round(image.width * factor), round(image.height * factor)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    return TF.crop(image, (height - size) // 2, (width - size) // 2, size, size)


def resize_longest(image: Image.Image, size: int) -> Image.Image:
    factor = size / max(image.size)
    width, height = round(image.width * factor), round(image.height * factor)
    return TF.pad(
        image.resize((width, height), Image.Resampling.BICUBIC), [0, 0, size - width, size - height]
    )


def normalised(image: Image.Image) -> Tensor:
    return TF.normalize(TF.to_tensor(image), [0.5] * 3, [0.5] * 3, inplace=True)
