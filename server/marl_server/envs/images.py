"""Encodes an image as a data URL, for the live page."""

import base64
import io
import math

import numpy as np
from PIL import Image

from marl.batch import Array

_LONGEST_SIDE = 1000


def data_url(pixels: Array) -> str:
    """`pixels` is [height, width, 3]."""
    picture, file = Image.fromarray(np.ascontiguousarray(pixels, np.uint8)), io.BytesIO()
    picture.reduce(math.ceil(max(picture.size) / _LONGEST_SIDE)).save(file, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"
