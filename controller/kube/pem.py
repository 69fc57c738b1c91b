"""Loads an in-memory certificate and key into the ssl module, which reads only files."""

import os
import ssl
import tempfile


def load_key_pair(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """Load `certificate` and `key` into `context`. On Linux the key is never written to disk."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("tls"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write(key + b"\n" + certificate)
        file.flush()
        file.seek(0)
        context.load_cert_chain(f"/dev/fd/{file.fileno()}", password=b"")  # Never prompt.
