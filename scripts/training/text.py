"""A narrow kind of text: a list of orders, and a letter that confirms each. Most of a letter follows from its list."""

import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
MASK = "<|mask|>"
VOCABULARY = 512

NAMES = [
    "Ada",
    "Bruno",
    "Chiara",
    "Dmitri",
    "Esme",
    "Farid",
    "Greta",
    "Hugo",
    "Imani",
    "Jonas",
    "Keiko",
    "Luis",
    "Mara",
    "Nils",
    "Odile",
    "Priya",
]
GOODS = [
    "pears",
    "nails",
    "candles",
    "maps",
    "ropes",
    "kettles",
    "lenses",
    "boots",
    "quills",
    "tiles",
    "spoons",
    "drums",
]
HOLDERS = ["crates", "boxes", "sacks", "barrels"]
TOWNS = ["Oslo", "Porto", "Ghent", "Turin", "Cork", "Riga", "Malmo", "Bern", "Split", "Leeds", "Lyon", "Graz"]
WAYS = ["rail", "barge", "lorry", "air"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
# The likeliest wording of each sentence comes first.
ODDS = [6, 3, 1]
THANKS = [
    "Dear {name}, thank you for your order of {count} {holder} of {goods}.",
    "Dear {name}, we have packed your {count} {holder} of {goods}.",
    "{name}, your {goods} are ready, all {count} {holder} of them.",
]
SENDING = [
    "They leave for {town} by {way} on {day}, and the price is {price} crowns.",
    "On {day} they go by {way} to {town}, for {price} crowns.",
    "Please send {price} crowns, and expect them in {town} after {day}.",
]


def exchange(rng: random.Random, orders: int) -> tuple[str, str]:
    """A list of orders, and its answer."""
    lines, letters = [], []
    for _ in range(orders):
        count, goods, town = rng.randint(2, 30), rng.choice(GOODS), rng.choice(TOWNS)
        facts = {
            "name": rng.choice(NAMES),
            "count": count,
            "holder": rng.choice(HOLDERS),
            "goods": goods,
            "town": town,
            "way": WAYS[TOWNS.index(town) % len(WAYS)],
            "day": DAYS[GOODS.index(goods) % len(DAYS)],
            "price": 3 * count,
        }
        lines.append("- {name}: {count} {holder} of {goods} to {town}\n".format(**facts))
        sentences = [rng.choices(wordings, ODDS)[0] for wordings in (THANKS, SENDING)]
        letters.append(" ".join(sentences).format(**facts) + "\n")
    return "Orders:\n" + "".join(lines) + "Letters:\n", "".join(letters) + END


def documents(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    return ["".join(exchange(rng, rng.randint(1, 5))) for _ in range(count)]


def held_out(seed: int) -> dict[str, str]:
    """Short prompts, and long ones that begin with earlier exchanges."""
    rng = random.Random(seed)
    prompts = {}
    for number in range(1, 5):
        prompts[f"short-{number}"] = exchange(rng, 4)[0]
        earlier = "".join(part for _ in range(4) for part in exchange(rng, 3))
        prompts[f"long-{number}"] = earlier + exchange(rng, 4)[0]
    return prompts


def train_tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END, MASK],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text.replace(END, "") for text in texts], trainer)
    return tokenizer
