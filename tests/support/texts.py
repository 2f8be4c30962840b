"""Text that is hard on tokenizers."""

VARIED = [
    "",
    " ",
    "Hello, world!",
    "  two spaces, then a tab\tand  \n\n  blank lines \r\n",
    "I'm sure they'LL say 'it's' 1234567.89 or 3 000½ ٣٤",
    "def f(x):\n    return {'a': x ** 2}  # note\n",
    "naïve café, cafe\u0301, Straße, İstanbul",
    "日本語のテキストと中文，한국어",
    "🙂👩‍👩‍👧 🇳🇿\u200b\ufeff\u00a0",
    "Привет, мир. مرحبا",
    "a" * 300 + "!" * 70,
]


def random_text(rng):
    def snippet():
        source = rng.choice(VARIED[1:])
        return source[rng.randrange(len(source)) :][: rng.randint(1, 9)]

    return "".join(snippet() for _ in range(rng.randint(1, 8)))
