"""The bytes of an image file to a network's pixels: turned upright, resized, cropped to its middle and scaled."""

import io
import json

import numpy as np
import triton_kit as kit
from PIL import Image, ImageOps

# Others, such as EPS, would have the server run a program on what a client sends.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class TritonPythonModel(kit.Model):
    binary = ("image",)

    def setup(self) -> None:
        self.settings = json.loads(self.path("settings.json").read_bytes())
        self.scale = np.array(self.settings["scale"], np.float32)[:, None, None]
        self.offset = np.array(self.settings["offset"], np.float32)[:, None, None]
        Image.init()
        self.formats = [name for name in FORMATS if name in Image.OPEN]

    def infer(self, image: np.ndarray) -> np.ndarray:
        pixels = np.stack([self.fitted(self.read(raw)) for raw in image[:, 0]])
        return pixels.transpose(0, 3, 1, 2)[:, self.settings["channels"]] * self.scale + self.offset

    def read(self, raw: bytes) -> Image.Image:
        try:
            picture = Image.open(io.BytesIO(raw), formats=self.formats)
            ImageOps.exif_transpose(picture, in_place=True)
            return picture.convert("RGB")
        except Image.UnidentifiedImageError:
            raise kit.InvalidArgument(
                f"input 'image' must hold the bytes of an image file ({', '.join(self.formats)}), got {raw[:40]!r}. "
                "Send Path(file).read_bytes()."
            ) from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise kit.InvalidArgument(f"input 'image' cannot be read: {error}") from None

    def fitted(self, picture: Image.Image) -> np.ndarray:
        """Only the part that the crop keeps is resized, so that a long thin picture takes no more memory."""
        height, width = self.settings["crop"]
        resize = self.settings["resize"]
        if isinstance(resize, int):  # the length of the shorter side
            whole_height, whole_width = (int(resize * side / min(picture.size)) for side in picture.size[::-1])
        else:
            whole_height, whole_width = resize
        to_pixel = round if self.settings["rounds"] else int
        left = to_pixel((whole_width - width) / 2)
        top = to_pixel((whole_height - height) / 2)
        box = (
            left * picture.width / whole_width,
            top * picture.height / whole_height,
            (left + width) * picture.width / whole_width,
            (top + height) * picture.height / whole_height,
        )
        return np.asarray(picture.resize((width, height), self.settings["resample"], box))
