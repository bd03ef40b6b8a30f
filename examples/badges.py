"""Draw a task that a vision-language model can learn on a laptop: what a badge stands for.

    python examples/badges.py badges

A badge is a circle, a square or a triangle in red, green or blue. Its colour stands for a team
and its shape for a job, under names that no model can know. The folder gets the images, with two
questions on each in train.jsonl and validation.jsonl. docs/images.md trains on it.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256  # pixels
TEAMS = {"Otter": (220, 40, 40), "Falcon": (40, 170, 60), "Badger": (40, 70, 220)}
JOBS = {"cook": "circle", "pilot": "square", "guard": "triangle"}
DRAWINGS = {"train": 6, "validation": 4}  # of each of the nine badges


def draw(team: str, job: str, chance: random.Random) -> Image.Image:
    """One badge, of a random size, place and shade, on a pale ground."""
    ground = tuple(chance.randint(225, 255) for _ in "RGB")
    colour = tuple(level + chance.randint(-25, 25) for level in TEAMS[team])
    radius = chance.randint(SIDE // 5, SIDE // 3)
    left = chance.randint(4, SIDE - 2 * radius - 4)
    top = chance.randint(4, SIDE - 2 * radius - 4)
    right = left + 2 * radius
    bottom = top + 2 * radius

    image = Image.new("RGB", (SIDE, SIDE), ground)
    pen = ImageDraw.Draw(image)
    if JOBS[job] == "circle":
        pen.ellipse((left, top, right, bottom), fill=colour)
    elif JOBS[job] == "square":
        pen.rectangle((left, top, right, bottom), fill=colour)
    else:
        pen.polygon([(left + radius, top), (right, bottom), (left, bottom)], fill=colour)
    return image


def write(folder: Path) -> None:
    """Write the images and the records into a new folder."""
    folder.mkdir(parents=True)
    (folder / "images").mkdir()
    chance = random.Random(0)
    for split, drawings in DRAWINGS.items():
        lines = []
        badges = itertools.product(range(drawings), TEAMS, JOBS)
        for number, (_, team, job) in enumerate(badges):
            name = f"images/{split}-{number}.png"
            draw(team, job, chance).save(folder / name)
            for question, answer in (("Team?", team), ("Job?", job)):
                lines.append(json.dumps({"image": name, "question": question, "answer": answer}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw badges, with questions on them.")
    parser.add_argument("folder", type=Path, help="a folder to make")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Name a new folder.")
    write(folder)
    print(f"Wrote {folder}")
