"""Engine-specific behavior: reserved fields, abort formats, metric names and adapter naming."""

from typing import Final

from router.protocol.engines.profile import EngineProfile
from router.protocol.engines.sglang import SglangProfile
from router.protocol.engines.vllm import VllmProfile

VLLM: Final[EngineProfile] = VllmProfile()
SGLANG: Final[EngineProfile] = SglangProfile()
PROFILES: Final = (VLLM, SGLANG)
