"""Reads the duration of an audio upload from its header, whose values are untrusted."""

import struct

_MAX_BYTES_PER_SECOND = 576_000  # 96 kHz, stereo, 24 bits.
_MAX_WAV_CHUNKS = 16
_UNCOMPRESSED_CODECS = (1, 3, 6, 7)  # PCM, floating point, A-law and mu-law.
_EXTENSIBLE_CODEC = 0xFFFE
_MAX_FLAC_EXPANSION = 1.1  # Noise does not compress, and frames have headers.


def read_duration(file: memoryview) -> float | None:
    """Return the seconds of a WAV or FLAC file, if they are plausible for its size."""
    seconds, magic = 0.0, bytes(file[:12])
    try:
        if magic[:4] == b"RIFF" and magic[8:] == b"WAVE":
            seconds = _read_wav_duration(file)
        elif magic[:4] == b"fLaC":
            seconds = _read_flac_duration(file)
    except struct.error, ZeroDivisionError:
        return None
    return seconds if 0 < len(file) <= seconds * _MAX_BYTES_PER_SECOND else None


def _read_wav_duration(file: memoryview) -> float:
    """Use the sample format and the file's size: a decoder may ignore the declared sizes."""
    offset = 12
    for _ in range(_MAX_WAV_CHUNKS):
        name, size = struct.unpack_from("<4sI", file, offset)
        if name == b"fmt ":
            codec, channels, sample_rate, bits = struct.unpack_from("<HHI6xH", file, offset + 8)
            if codec == _EXTENSIBLE_CODEC:
                [codec] = struct.unpack_from("<H", file, offset + 32)
            bit_rate: int = sample_rate * channels * bits
            return len(file) * 8 / bit_rate if codec in _UNCOMPRESSED_CODECS else 0.0
        offset += 8 + size + size % 2
    return 0.0


def _read_flac_duration(file: memoryview) -> float:
    stream_info: int = struct.unpack_from(">Q", file, 18)[0]
    sample_rate, sample_count = stream_info >> 44, stream_info & ((1 << 36) - 1)
    channels, bits = (stream_info >> 41 & 7) + 1, (stream_info >> 36 & 31) + 1
    max_size = sample_count * channels * bits / 8 * _MAX_FLAC_EXPANSION
    return sample_count / sample_rate if len(file) <= max_size else 0.0
