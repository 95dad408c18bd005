import numpy as np
import pytest
import scipy.signal
import soundfile
from numpy.testing import assert_allclose

from fastnn.datasets import log_mel
from tiny import generate_normal


def generate_tones(rate):
    time = np.arange(rate // 2) / rate
    return 0.4 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 2000 * time)


def test_features_match_a_mel_filtered_spectrogram():
    sound = generate_normal(3000) / 4
    frequencies, _, density = scipy.signal.spectrogram(sound, 8000, "hann", 200, 120, 256, detrend=False)
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 4000 / 700), 22) / 2595) - 1)
    low, middle, high = (edges[offset : offset + 20, None] for offset in range(3))
    triangles = np.minimum((frequencies - low) / (middle - low), (high - frequencies) / (high - middle)).clip(
        0
    )
    assert_allclose(
        log_mel(sound, rate=8000, bands=20),
        np.log(triangles @ density * 8000 / 256).T,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("name", "subtype", "channels", "rate"),
    [
        ("a.wav", "PCM_16", 1, 8000),
        ("a.WAV", "PCM_24", 2, 44100),
        ("a.flac", "PCM_16", 2, 22050),
        ("a.wav", "FLOAT", 1, 16000),
        ("a.wav", "PCM_U8", 1, 8000),
    ],
)
def test_file_format_and_sample_rate_do_not_change_the_features(name, subtype, channels, rate, tmp_path):
    soundfile.write(tmp_path / name, np.tile(generate_tones(rate)[:, None], channels), rate, subtype)
    expected, actual = log_mel(generate_tones(8000), rate=8000), log_mel(tmp_path / name)
    assert (actual.shape, actual.dtype) == ((48, 40), np.float32)
    assert_allclose(actual[expected > -5], expected[expected > -5], atol=0.1)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 24000, 32000, 44100, 48000, 96000])
def test_broadband_features_do_not_depend_on_the_sample_rate(rate):
    generator = np.random.default_rng(0)
    frequencies, phases = generator.uniform(20, 3900, 200), generator.uniform(0, 7, 200)

    def compute_features(rate):
        times = np.arange(rate // 5)[:, None] / rate
        return log_mel(np.sin(2 * np.pi * frequencies * times + phases).sum(axis=1) / 100, rate=rate)

    assert_allclose(compute_features(rate), compute_features(16000), atol=0.1)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 44100, 48000])
def test_frame_count_depends_only_on_duration(rate):
    milliseconds = np.arange(25, 120)
    features = log_mel([np.zeros(duration * rate // 1000) for duration in milliseconds], rate=rate)
    assert list(map(len, features)) == ((milliseconds - 25) // 10 + 1).tolist()


def test_highest_extends_the_frequency_range():
    high_tone = np.sin(2 * np.pi * 7500 * np.arange(4410) / 44100)
    assert (log_mel(high_tone, rate=44100, highest=8000).argmax(axis=1) == 39).all()


def test_low_sample_rate_requires_highest():
    with pytest.raises(ValueError, match="pass highest=500"):
        log_mel(generate_normal(4000), rate=1000, window=0.5)
    assert log_mel(generate_normal(4000), rate=1000, window=0.5, hop=0.5, highest=500).shape == (8, 40)


def test_batch_of_clips_is_not_averaged_as_channels():
    clips = generate_normal(300, 250)
    with pytest.raises(ValueError, match=r"\(300, 250\).*pass list\(sound\)"):
        log_mel(clips, rate=8000)
    assert_allclose(log_mel(clips[:, :8], rate=8000), log_mel(clips[:, :8].mean(axis=1), rate=8000))


def test_list_accepts_integer_samples_and_short_silence():
    from_integers, from_silence = log_mel(
        [(generate_tones(8000) * 32768).astype(np.int16), np.zeros(5)], rate=8000
    )
    assert_allclose(np.exp(from_integers), np.exp(log_mel(generate_tones(8000), rate=8000)), atol=1e-5)
    assert_allclose(from_silence, np.full((1, 40), np.log(1e-10)), rtol=1e-6)


def test_invalid_sound_error_names_the_cause(tmp_path):
    for rate in (8000, 16000):
        soundfile.write(tmp_path / f"{rate}.wav", generate_tones(rate), rate)
    (tmp_path / "text.wav").write_text("no sound")
    with pytest.raises(ValueError, match="pass highest=4000"):
        log_mel([tmp_path / "8000.wav", tmp_path / "16000.wav"], highest=8000)
    with pytest.raises(ValueError, match="does not resample"):
        log_mel(tmp_path / "8000.wav", rate=16000)
    with pytest.raises(ValueError, match=r"cannot read the sound .*text\.wav"):
        log_mel(tmp_path / "text.wav")
    with pytest.raises(ValueError, match=r"\(samples, channels\)"):
        log_mel(np.zeros((2, 900)), rate=8000)
