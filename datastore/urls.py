"""Validates URLs that may contain a password, which urllib's error messages would quote."""

from urllib.parse import urlsplit


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
