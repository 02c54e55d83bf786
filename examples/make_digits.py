"""Writes sheets of four handwritten digits, with a question about each digit: train.jsonl, test.jsonl and the images.

No digit is on two sheets, so the test sheets show only digits that training never sees.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository (CC BY 4.0). Here they are enlarged, inverted and laid out on sheets.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CORNERS = ("top left", "top right", "bottom left", "bottom right")
DIGIT, MARGIN = 96, 16  # in pixels
CELL = DIGIT + 2 * MARGIN
DARKEST = 16  # the dataset's largest value


def draw_sheet(digits: np.ndarray) -> Image.Image:
    sheet = Image.new("L", (2 * CELL, 2 * CELL), "white")
    for corner, ink in enumerate(digits):
        small = Image.fromarray((255 * (1 - ink / DARKEST)).round().astype(np.uint8))
        row, column = divmod(corner, 2)
        sheet.paste(small.resize((DIGIT, DIGIT), Image.BICUBIC), (column * CELL + MARGIN, row * CELL + MARGIN))
    return sheet


def make_row(image: str, corner: str, digit: int) -> dict:
    question = {"role": "user", "content": f"Which digit is at the {corner}? Answer with the digit alone."}
    return {"image": image, "messages": [question, {"role": "assistant", "content": str(digit)}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=int, default=64, help="sheets to train on (default: 64)")
    parser.add_argument("--test", type=int, default=25, help="sheets to hold out (default: 25)")
    parser.add_argument("--output", type=Path, default=Path("digits"), help="the folder to write (default: digits)")
    arguments = parser.parse_args()
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    sheets = order[: len(order) - len(order) % len(CORNERS)].reshape(-1, len(CORNERS))
    if min(arguments.train, arguments.test) < 0 or arguments.train + arguments.test > len(sheets):
        parser.error(f"--train and --test must add up to at most {len(sheets)} sheets, and neither may be negative")
    # Taken from opposite ends, so that a change to --train leaves the test sheets as they are.
    for split, chosen in (("train", sheets[: arguments.train]), ("test", sheets[::-1][: arguments.test])):
        (arguments.output / split).mkdir(parents=True, exist_ok=True)
        rows = []
        for number, sheet in enumerate(chosen):
            image = f"{split}/{number}.png"
            draw_sheet(digits.images[sheet]).save(arguments.output / image)
            rows += [make_row(image, *pair) for pair in zip(CORNERS, digits.target[sheet], strict=True)]
        (arguments.output / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
