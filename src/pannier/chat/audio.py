"""Audio files to mono samples. The decoders are native code, so they run in a child that may crash or hang."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import closing

import msgspec

from pannier import child
from pannier.engine.ipc.work import SAMPLE_RATE, Audio
from pannier.errors import InvalidRequestError

MAX_MINUTES = 30  # of all the clips of a request
MAX_SAMPLES = MAX_MINUTES * 60 * SAMPLE_RATE
DEADLINE_S = 60
_BLOCK_SAMPLES = 16384
# WAV, FLAC, Ogg, MP3 with and without a tag; then MP4 audio and WebM, which are known only to be refused as audio.
_START = re.compile(
    rb"(?:RIFF|RF64)....WAVE|fLaC|OggS|ID3|\xff[\xe2-\xfd]|....ftypM4A|\x1a\x45\xdf\xa3", flags=re.DOTALL
)


def is_audio(file: bytes) -> bool:
    return _START.match(file) is not None


def decode(files: Mapping[int, bytes]) -> dict[int, Audio]:
    """Clips by their numbers in the request. Decoding stops once they have more samples together than are allowed."""
    found: dict[int, Audio] = {}
    most_samples = MAX_SAMPLES
    with closing(child.Child(__name__)) as decoder:
        for number, file in files.items():
            try:
                data = msgspec.json.decode(decoder.ask((file, most_samples), DEADLINE_S), type=bytes | None)
            except child.ChildFailedError:
                data = b""
            if data is None:
                raise too_long()
            if not data:
                raise InvalidRequestError(
                    f"audio {number} is empty, damaged or in another format; send WAV, MP3, FLAC or Ogg Vorbis"
                )
            found[number] = Audio(hashlib.sha256(data).digest(), len(data) // 4, data)
            most_samples -= found[number].samples
    return found


def too_long() -> InvalidRequestError:
    return InvalidRequestError(f"the request has more than {MAX_MINUTES} minutes of audio; send it in parts")


def _samples(question: bytes) -> bytes | None:
    """In the child. None if there are too many, and none if the file cannot be read."""
    import miniaudio
    import numpy as np

    file, most_samples = msgspec.json.decode(question, type=tuple[bytes, int])
    data = bytearray()
    try:
        for block in miniaudio.stream_memory(file, miniaudio.SampleFormat.FLOAT32, 1, SAMPLE_RATE, _BLOCK_SAMPLES):
            data += block
            if len(data) > 4 * most_samples:
                return None
        # The decoder ends quietly where a file is damaged. Only FLAC's header can be trusted to tell that.
        if file.startswith(b"fLaC") and len(data) / 4 / SAMPLE_RATE < miniaudio.flac_get_info(file).duration - 0.01:
            return b""
    except miniaudio.MiniaudioError:
        return b""
    # A file of floats can hold any bits, and one NaN would spread to every logit.
    return np.nan_to_num(np.frombuffer(data, np.float32)).clip(-1, 1).tobytes()


if __name__ == "__main__":
    child.serve(_samples)
