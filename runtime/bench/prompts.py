"""The built-in prompts. Drafters do very differently on these four kinds of text."""

_FILE = '''class Inventory:
    """Counts the items in a store room."""

    def __init__(self):
        self.counts = {}

    def add(self, item, amount=1):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self.counts[item] = self.counts.get(item, 0) + amount

    def remove(self, item, amount=1):
        if self.counts.get(item, 0) < amount:
            raise KeyError(f"there is not enough of {item}")
        self.counts[item] -= amount
        if self.counts[item] == 0:
            del self.counts[item]

    def total(self):
        return sum(self.counts.values())

    def report(self):
        return [f"{item}: {count}" for item, count in sorted(self.counts.items())]
'''

PROMPTS = {
    "prose": "Write a long story about a lighthouse keeper who finds a map in a bottle.",
    "reasoning": (
        "A tank holds 840 litres. One pipe fills it in 12 hours, a second in 21 hours, and a drain empties it in 28 "
        "hours. All are opened at 6:00, and the drain is closed at 9:00. When is the tank full? Work step by step."
    ),
    "code": "Write a Python class for a least-recently-used cache, with get, put and resize, and then tests for it.",
    "editing": f"```python\n{_FILE}```\nRewrite this class with `amount` renamed to `quantity`. "
    "Reply with only the code.",
}
