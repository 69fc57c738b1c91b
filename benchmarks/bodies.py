"""The CPU time and memory needed to parse one request body, typical or adversarial.

    python -m benchmarks.bodies

It times `Request.parse`, `build_prompt` and `Request.encode`, without a socket. Each adversarial
shape runs at sizes a factor of ten apart, to show whether its cost is superlinear.
"""

import json
import timeit
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from router.protocol.apis import CHAT
from router.protocol.errors import RouterError
from router.protocol.prompt import build_prompt
from router.protocol.request import Request


def encode_chat(*contents: object) -> bytes:
    messages = [{"role": "user", "content": content} for content in contents]
    return json.dumps({"model": "demo", "stream": True, "messages": messages}).encode()


def build_image(size: int) -> object:
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}


def encode_form(part: bytes, count: int) -> bytes:
    model = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\ndemo\r\n'
    return model + part * count + b"--b--\r\n"


SHAPES: dict[str, Callable[[int], bytes]] = {
    "Text": lambda size: encode_chat("Some words.\n" * (size // 13)),
    "Escaped Chinese": lambda size: encode_chat("漢" * (size // 6)),
    "One image": lambda size: encode_chat([build_image(size)]),
    "Images of 5 KB": lambda size: encode_chat([build_image(5000)] * (size // 5000)),
    "Tiny images": lambda size: encode_chat([build_image(0)] * (size // 73)),
    "Empty objects": lambda size: encode_chat([{}] * (size // 4)),
    "Text and a lone surrogate": lambda size: encode_chat(
        "Some words.\n" * (size // 13) + "\ud83d"
    ),
    "An image and a lone surrogate": lambda size: encode_chat([build_image(size)], "\ud83d"),
    "Top-level fields": lambda size: json.dumps(dict.fromkeys(range(size // 15))).encode(),
    "A form with a file": lambda size: encode_form(b"--b\r\nA: b\r\n\r\n%b\r\n" % bytes(size), 1),
    "A form of headers": lambda size: encode_form(
        b"--b\r\nA:%b\r\n\r\n\r\n" % (b" " * 4000), size // 4000
    ),
}


def parse_request(data: bytes) -> Request:
    content_type = (
        "multipart/form-data; boundary=b" if data.startswith(b"--") else "application/json"
    )
    request = Request("POST", CHAT.label, CHAT, {"Content-Type": content_type})
    with suppress(RouterError):
        request.prompt = build_prompt(request.parse_body(data))
        request.encode_body("real")
    return request


def time_parsing(data: bytes, number: int, repeat: int) -> float:
    return min(timeit.repeat(partial(parse_request, data), number=number, repeat=repeat)) / number


def main() -> None:
    for name, turns, words in (("1 KB", 3, 50), ("64 KB", 40, 260)):
        seconds = time_parsing(encode_chat(*["words " * words] * turns), 50, 300)
        print(f"A chat of {name}: {seconds * 1e6:.1f} µs")
    print("\n| Body | 0.2 MB | 2 MB | 20 MB | Maximum extra memory |\n|---|---|---|---|---|")
    for name, build_body in SHAPES.items():
        times, max_overhead = [], 0.0
        for size in (200_000, 2_000_000, 20_000_000):
            data = build_body(size)
            times.append(f"{time_parsing(data, 1, 3) * 1000:.1f} ms")
            tracemalloc.start()
            request = parse_request(bytes(memoryview(data)))
            max_overhead = max(max_overhead, tracemalloc.get_traced_memory()[0] / len(data) - 1)
            tracemalloc.stop()
        suffix = "" if request.body else " (rejected)"
        print(f"| {name}{suffix} | {' | '.join(times)} | {max_overhead:.0%} |", flush=True)


if __name__ == "__main__":
    main()
