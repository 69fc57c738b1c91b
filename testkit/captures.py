"""Reads captured output of a real vLLM. tests/captures/README.md describes each file."""

from pathlib import Path

_CAPTURES = Path(__file__).parents[1] / "tests" / "captures"


def read_capture(name: str) -> bytes:
    return (_CAPTURES / name).read_bytes()


def read_kv_event_messages() -> list[list[bytes]]:
    lines = read_capture("kv-events.hex").decode().splitlines()
    return [list(map(bytes.fromhex, line.split(":"))) for line in lines if not line.startswith("#")]
