"""Draws pictures of one coloured shape each. `python -m benchmarks.pictures` writes those of the recipe."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = ("red", "blue", "green", "yellow")
SHAPES = ("circle", "square", "triangle")


def draw(number: int, size: tuple[int, int] = (640, 480), grain: int = 0) -> Image.Image:
    """Return a picture. With `grain` it is as noisy as a photograph, and no two parts of it are equal."""
    rng, (width, height) = np.random.default_rng(number), size
    background = 255 - rng.integers(grain + 1, size=(height, width, 3), dtype=np.uint8)
    image, shape, colour = Image.fromarray(background), SHAPES[number % 3], COLOURS[number % 4]
    circle = (width * rng.uniform(0.4, 0.6), height * rng.uniform(0.45, 0.55), height * rng.uniform(0.3, 0.4))
    if shape == "circle":
        ImageDraw.Draw(image).circle(circle[:2], circle[2], fill=colour)
    else:
        ImageDraw.Draw(image).regular_polygon(circle, 4 if shape == "square" else 3, fill=colour)
    return image


def main() -> None:
    folder = Path(__file__).parents[1] / "jobs/pictures"
    folder.mkdir(exist_ok=True)
    for number in range(4):
        image = draw(number, (320, 320)).quantize(2)
        image.save(folder / f"{COLOURS[number % 4]}-{SHAPES[number % 3]}.png", optimize=True)


if __name__ == "__main__":
    main()
