"""Made-up photographs of handwritten digits: paper, light, a pen and a phone's camera."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

PAPERS = [(245, 245, 240), (200, 200, 200), (170, 165, 155), (235, 220, 170), (190, 205, 225), (140, 135, 130)]
INKS = [
    (0.1, 0.1, 0.12),
    (0.15, 0.22, 0.65),
    (0.25, 0.3, 0.55),
    (0.5, 0.5, 0.5),
    (0.8, 0.15, 0.15),
]  # light let through


def arc(x, y, width, height, start, stop):
    angles = np.radians(np.linspace(start, stop, 24))
    return list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True))


STROKES = [
    [arc(0.5, 0.5, 0.3, 0.5, -90, 275)],
    [[(0.55, 0), (0.48, 1)]],
    [[*arc(0.48, 0.26, 0.27, 0.26, 190, 395), (0.18, 1), (0.85, 0.97)]],
    [arc(0.45, 0.24, 0.28, 0.24, 205, 450) + arc(0.45, 0.74, 0.32, 0.26, 270, 515)],
    [[(0.28, 0), (0.15, 0.58), (0.85, 0.55)], [(0.7, 0.03), (0.65, 1)]],
    [[(0.3, 0.03), *arc(0.45, 0.7, 0.32, 0.3, 235, 510)], [(0.38, 0.03), (0.85, 0)]],
    [arc(0.7, 0.68, 0.48, 0.68, 265, 180) + arc(0.5, 0.74, 0.28, 0.26, 180, -180)],
    [[(0.15, 0.02), (0.82, 0), (0.42, 1)]],
    [arc(0.5, 0.23, 0.24, 0.23, 0, 360), arc(0.5, 0.73, 0.28, 0.27, 0, 360)],
    [[*arc(0.47, 0.25, 0.27, 0.25, 0, -360), (0.66, 1)]],
]


def drawn(digit, rng):
    """A digit in the thin line of a pen, white on black, with a shaky and slanting hand."""
    page = Image.new("L", (400, 400))
    slant, width, line = rng.uniform(-0.25, 0.1), rng.uniform(0.8, 1.15), int(rng.integers(5, 15))
    for stroke in STROKES[digit]:
        points = np.array(stroke) - 0.5
        points += 0.025 * np.sin(points[:, ::-1] * 6 + rng.uniform(0, 6, 2))
        points[:, 0] = points[:, 0] * width + points[:, 1] * slant
        ImageDraw.Draw(page).line((points * 280 + 200).ravel().tolist(), 255, line, "curve")
    return page


def traced(image):
    """An MNIST digit, enlarged and made thinner."""
    large = Image.fromarray(np.uint8(image[0] * 255)).resize((400, 400), Image.Resampling.BICUBIC)
    return large.point(lambda value: 255 * (value > 170))


def photograph(writing, rng, path, size=(640, 480), ruled=False, table=False):
    """Save a JPEG of `writing`, small and off-centre on tinted paper, in uneven light and perhaps a shadow."""
    width, height = size if rng.random() < 0.5 else size[::-1]
    side = int(min(size) * rng.uniform(0.15, 0.7))
    sheet = Image.new("L", (width, height))
    margin = min(size) // 8 if table else 0
    corner = [int(rng.integers(margin, length - side - margin)) for length in (width, height)]
    sheet.paste(writing.rotate(rng.uniform(-8, 8), Image.Resampling.BILINEAR).resize((side, side)), corner)
    y, x = np.ogrid[:height, :width]
    y, x = np.float32(y / height - 0.5), np.float32(x / width - 0.5)
    pressure = 0.85 + 0.15 * np.sin(x * 40 + y * 31)
    cover = (np.asarray(sheet, np.float32) / 255 * pressure)[..., None]
    scene = np.float32(PAPERS[rng.integers(len(PAPERS))]) * (
        1 - cover * (1 - np.float32(INKS[rng.integers(len(INKS))]))
    )
    if ruled:
        scene[(y + x * rng.uniform(-0.05, 0.05)) * 12 % 1 < 0.04] *= np.float32([0.78, 0.85, 0.95])
    if table:
        tilt = rng.uniform(-0.08, 0.08)
        scene[(abs(x + tilt * y) > 0.44) | (abs(y - tilt * x) > 0.45)] = (90, 60, 40)

    across, down = rng.uniform(-0.35, 0.35, 2).tolist()
    light = 0.9 + across * x + down * y - 0.3 * (x**2 + y**2)
    if rng.random() < 0.6:
        angle = rng.uniform(0, 2 * np.pi)
        distance = float(np.cos(angle)) * x + float(np.sin(angle)) * y - rng.uniform(-0.1, 0.3)
        light *= 1 - rng.uniform(0.2, 0.5) * np.clip(distance / rng.uniform(0.01, 0.2), 0, 1)
    noise = rng.standard_normal((height, width, 1), np.float32) * rng.uniform(2, 7)
    photo = Image.fromarray(np.uint8(np.clip(scene * light[..., None] + noise, 0, 255)))
    photo.filter(ImageFilter.BoxBlur(rng.uniform(0, 0.7))).save(path, quality=int(rng.integers(55, 92)))
