"""Write this folder's data: made-up orders to a shop, and the JSON that each stands for.

    python examples/orders/generate.py

The sentences are drawn from model-written patterns. No order is in two files.
"""

import itertools
import json
import random
from pathlib import Path

INSTRUCTION = "Write the order as JSON."
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "ten": 10, "a dozen": 12}
COLORS = ["red", "blue", "green", "black", "white", "yellow"]
ITEMS = ["mug", "lamp", "chair", "towel", "plate", "pen", "candle", "basket"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Madrid", "Sydney", "Toronto"]
PATTERNS = [
    "Please send {count} {color} {item}s to {city}.",
    "Our office in {city} needs {count} {item}s, all {color}.",
    "Could I have {count} of the {color} {item}s? I live in {city}.",
    "Ship to {city}: {color} {item}s, {count} of them.",
    "I like your {item}s in {color}. Bring {count} to {city}.",
]


def make_row(order: tuple[str, str, str, str], draws: random.Random, *, is_pair: bool) -> dict:
    count, color, item, city = order
    request = draws.choice(PATTERNS).format(count=count, color=color, item=item, city=city)
    prompt = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": request}]
    right = {"item": item, "color": color, "count": COUNTS[count], "city": city}
    if not is_pair:
        return {"messages": prompt + answer(json.dumps(right))}
    chatty = f"Sure! Your order is {count} {color} {item}s, to be sent to {city}."
    return {"prompt": prompt, "chosen": answer(json.dumps(right)), "rejected": answer(chatty)}


def answer(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def write_files(folder: Path) -> None:
    draws = random.Random(0)
    orders = list(itertools.product(COUNTS, COLORS, ITEMS, CITIES))
    draws.shuffle(orders)
    sizes = {"chats-train": 96, "chats-val": 32, "pairs-train": 48, "pairs-val": 16}
    for name, size in sizes.items():
        rows = [make_row(orders.pop(), draws, is_pair="pairs" in name) for _ in range(size)]
        lines = [json.dumps(row) + "\n" for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    write_files(Path(__file__).parent)
