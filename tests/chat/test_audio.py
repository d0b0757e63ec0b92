import numpy as np
import pytest

from pannier.chat import audio, media
from pannier.errors import InvalidRequestError
from tests.chat.test_images import NOISE, decoded, file_of
from tests.support.projectors import audio_file, sweep

SECOND = audio_file(sweep(1))


def test_every_kind_of_file_becomes_the_same_mono_samples():
    kinds = [("WAV", "PCM_16", 44100), ("RF64", "PCM_24", 8000), ("FLAC", "PCM_16", 48000)]
    kinds += [("MP3", "MPEG_LAYER_III", 44100), ("OGG", "VORBIS", 22050)]
    files = [audio_file(np.stack([sweep(1, 440, kind[2])] * 2, axis=1), *kind) for kind in kinds]

    for clip in decoded(files):
        spectrum = np.abs(np.fft.rfft(np.frombuffer(clip.data, np.float32), 16000))
        assert clip.samples == pytest.approx(16000, rel=0.1) and 440 <= spectrum.argmax() <= 480


def test_samples_that_are_no_numbers_or_too_loud_are_tamed():
    (clip,) = decoded([audio_file(np.array([np.nan, np.inf, -1e30, 0.5], np.float32))])

    assert list(np.frombuffer(clip.data, np.float32)) == [0, 1, -1, 0.5]


@pytest.mark.parametrize(
    "file", [audio_file(sweep(0)), audio_file(sweep(3), "FLAC", "PCM_16")[:-3000], b"\0\0\0 ftypM4A "], ids=range(3)
)
def test_what_cannot_be_decoded_is_refused_by_its_number(file):
    with pytest.raises(InvalidRequestError, match="audio 2 is empty, damaged or in another format"):
        decoded([file_of(NOISE), file])


def test_decoder_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(audio, "DEADLINE_S", 0.001)

    with pytest.raises(InvalidRequestError, match="audio 1"):
        decoded([SECOND])


def test_small_file_that_unpacks_to_days_is_stopped_at_the_limit(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 100_000)

    with pytest.raises(InvalidRequestError, match="minutes of audio"):
        decoded([audio_file(np.zeros(500_000), subtype="PCM_U8", rate=1)])


def test_repeated_clip_is_decoded_once_and_counts_each_time(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 40_000)
    decoder = media.Decoder()

    assert decoded([SECOND], decoder)[0] is decoded([SECOND] * 2, decoder)[1]
    with pytest.raises(InvalidRequestError, match="minutes of audio"):
        decoded([SECOND] * 3, decoder)
