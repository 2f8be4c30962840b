import random

from longdraft.runtime.text_stream import TextStream
from tests.support.texts import random_text


def test_any_cut_into_tokens_prints_the_text_before_the_stop_string():
    rng, stopped = random.Random(0), 0
    for _ in range(500):
        text = random_text(rng)
        stop = (text if rng.random() < 0.5 else random_text(rng))[rng.randrange(5) :][: rng.randint(1, 6)] or "?"
        stream, data, printed = TextStream([stop]), text.encode(), ""
        while data and not stream.stopped:
            size = rng.randint(1, 5)
            printed, data = printed + stream.push(data[:size]), data[size:]
        assert printed + stream.flush() == text.partition(stop)[0]
        assert stream.stopped == (stop if stop in text else None)
        stopped += stop in text
    assert 100 < stopped < 400


def test_text_is_held_back_only_while_it_could_start_a_stop_string():
    stream = TextStream(["END", ""])
    assert [stream.push(piece) for piece in (b"an E", b"N", b"T \xf0\x9f", b"\x99\x82 E")] == ["an ", "", "ENT ", "🙂 "]
    assert stream.flush() == "E"


def test_broken_bytes_are_replaced():
    stream = TextStream([])
    assert stream.push(b"a\xffb\xe6") + stream.flush() == "a\ufffdb\ufffd"
