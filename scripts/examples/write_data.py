"""Write the example adapters' training data.

The phrasings and their labels were written by a language model. This script only combines them,
with a fixed seed, so it writes the same files each time.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

PRODUCTS = [
    "kettle", "laptop", "desk lamp", "monitor", "blender", "router", "backpack", "keyboard",
    "camera", "printer", "toaster", "tablet", "office chair", "speaker", "watch", "bicycle",
    "coffee grinder", "phone", "jacket", "vacuum", "heater", "microwave", "tent", "drill",
]  # fmt: skip

COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong amount.",
        "Why did you bill me extra for the {}?",
        "My card was declined when I paid for the {}.",
        "The discount on the {} is missing from my bill.",
        "There is a fee I don't recognise on the {} receipt.",
        "You overcharged me for a {}.",
    ],
    "shipping": [
        "My {} still hasn't arrived.",
        "Where is my {}? The tracking page has not changed in a week.",
        "The {} was delivered to the wrong address.",
        "The courier lost the parcel with my {}.",
        "When will the {} ship?",
        "Delivery of the {} is late again.",
        "I never received the {}.",
    ],
    "defect": [
        "The {} stopped working after two days.",
        "My {} arrived broken.",
        "The new {} makes a strange noise.",
        "There is a crack in the {}.",
        "My {} won't turn on.",
        "A part fell off the {} the first time I used it.",
        "The {} you sent is faulty.",
    ],
    "return": [
        "I want to send the {} back.",
        "How do I return a {}?",
        "I changed my mind about the {} and would like a refund.",
        "Can I exchange the {} for another colour?",
        "Please send a return label for the {}.",
        "I don't need the {} any more, can you take it back?",
        "I'd like to return the {}, it is too big.",
    ],
}
URGENCY = {
    "high": ["This is urgent!", "Please fix this today.", "I need an answer ASAP.", "Help, now!"],
    "normal": ["", "", "Thanks.", "Can you help?", "Please advise."],
    "low": ["No rush.", "Whenever you have time.", "It can wait.", "Not urgent."],
}
ORDERS = ["Order {}.", "My order number is {}.", "It is order #{}.", "(order {})", "Ref {}."]
GREETINGS = ["", "", "", "Hi,", "Hello.", "Good morning.", "Hey team,"]
DAYS = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
OPENERS = ["", "", "", "run it", "back up the database", "send the report", "schedule a job"]


def support(rng: random.Random) -> tuple[str, str]:
    category, priority = rng.choice(list(COMPLAINTS)), rng.choice(list(URGENCY))
    product = rng.choice(PRODUCTS)
    order = str(rng.randrange(1000, 99999)) if rng.random() < 0.65 else None
    parts = [rng.choice(COMPLAINTS[category]).format(product), rng.choice(URGENCY[priority])]
    if order:
        parts.insert(rng.randrange(3), rng.choice(ORDERS).format(order))
    ticket = {"category": category, "priority": priority, "product": product, "order": order}
    return " ".join(filter(None, [rng.choice(GREETINGS), *parts])), json.dumps(ticket)


def time_of_day(rng: random.Random) -> tuple[str, str]:
    hour, minute = rng.randrange(24), rng.choice([0, 0, 0, 0, 5, 10, 15, 20, 30, 30, 40, 45, 50])
    if rng.random() < 0.4:
        return f"{hour}:{minute:02}", f"{minute} {hour}"
    clock = f"{hour % 12 or 12}" + (f":{minute:02}" if minute else "")
    return clock + rng.choice(["", " "]) + ("am" if hour < 12 else "pm"), f"{minute} {hour}"


def cron(rng: random.Random) -> tuple[str, str]:
    at, fields = time_of_day(rng)
    day, date = rng.randrange(7), rng.randrange(1, 29)
    minutes, hours = rng.choice([2, 3, 5, 10, 15, 20, 30]), rng.choice([2, 3, 4, 6, 8, 12])
    weekly = f"{fields} * * {day}"
    phrase, line = rng.choice(
        [
            (f"every {minutes} minutes", f"*/{minutes} * * * *"),
            (f"every {hours} hours", f"0 */{hours} * * *"),
            (rng.choice([f"every day at {at}", f"daily at {at}"]), f"{fields} * * *"),
            (f"every {DAYS[day]} at {at}", weekly),
            (f"at {at} on {DAYS[day]}s", weekly),
            (f"on {DAYS[day]}s at {at}", weekly),
            (rng.choice([f"every weekday at {at}", f"at {at} on weekdays"]), f"{fields} * * 1-5"),
            (f"on weekends at {at}", f"{fields} * * 0,6"),
            (f"on day {date} of every month at {at}", f"{fields} {date} * *"),
        ]
    )
    text = f"{rng.choice(OPENERS)} {phrase}".strip()
    return (text[0].upper() + text[1:] if rng.random() < 0.5 else text), line


def write(path: Path, example: Callable[[random.Random], tuple[str, str]], count: int) -> None:
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        question, answer = example(rng)
        pairs[question] = answer
    lines = []
    for question, answer in pairs.items():
        turns = [("user", question), ("assistant", answer)]
        messages = [{"role": role, "content": text} for role, text in turns]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines[:-50]), "utf-8")
    path.with_stem(f"{path.stem}-held-out").write_text("".join(lines[-50:]), "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1], "support.jsonl"), support, 650)
    write(Path(sys.argv[1], "cron.jsonl"), cron, 1250)
