"""Log-mel features of sound."""

import itertools
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..base.arguments import validate_float, validate_integer
from ..base.arrays import Array, FloatArray, check_values, convert_to_array, convert_to_numeric
from ..base.optional import import_optional
from ..data.images import is_path

_FLOOR = 1e-10  # of a band's power, 100 dB below full scale
_FRAMES_AT_ONCE = 1024
_DEFAULT_MAX_FREQUENCY = 4000  # the range that every common sample rate covers, from 8 kHz up
_REFERENCE_RATE = 16000  # whose FFT bin spacing all rates use
_MAX_CHANNELS = 64  # seventh-order ambisonics. An array with more columns is a batch of clips.


def log_mel(
    sound: Any,
    *,
    rate: float | None = None,
    bands: int = 40,
    window: float = 0.025,
    hop: float = 0.01,
    highest: float | None = None,
) -> Any:
    """The logarithm of the power in mel bands, `(frames, bands)`, or a list of those for a list of sounds.

    A sound is a file, or an array `(samples,)` or `(samples, channels)` at `rate` samples a second. Channels
    are averaged, and integers count from their type's full scale. Hann windows of `window` seconds start
    every `hop`, and a shorter sound is padded with silence. The bands span 0 to `highest` hertz, by default
    4000, and the features do not depend on the rate, which must be at least twice `highest`.
    """
    if hasattr(sound, "__array__") or hasattr(sound, "__dlpack__"):
        sound = convert_to_array("sound", sound)
    is_one = is_path(sound) or (isinstance(sound, np.ndarray) and sound.dtype.kind in "iuf")
    if not is_one and not isinstance(sound, Iterable):
        raise TypeError(f"sound must be a file, an array or a list of those, got {sound!r}")
    bands, window = validate_integer("bands", bands), validate_float("window", window, 0)
    max_frequency = _DEFAULT_MAX_FREQUENCY if highest is None else validate_float("highest", highest, 1)
    features = []
    for index, item in enumerate([sound] if is_one else sound):
        name = str(item) if is_path(item) else f"sound {index}"
        samples, sample_rate = (
            _read(item)
            if is_path(item)
            else (convert_to_numeric(name, item), validate_float("rate", rate, 1))
        )
        if rate is not None and sample_rate != rate:
            raise ValueError(
                f"{name} has the sample rate {sample_rate:g}, and rate={rate:g} does not resample: omit "
                "rate, since the features do not depend on it"
            )
        if max_frequency > sample_rate / 2:
            raise ValueError(
                f"{name} has the sample rate {sample_rate:g}, so it holds nothing up to {max_frequency:g} "
                f"Hz: pass highest={sample_rate / 2:g} for all recordings"
            )
        features.append(
            _features(
                _mono(name, samples),
                window * sample_rate,
                validate_float("hop", hop, 1 / sample_rate) * sample_rate,
                _filters(window, sample_rate, bands, max_frequency),
            )
        )
    return features[0] if is_one else features


def _read(path: Any) -> tuple[Array, float]:
    soundfile = import_optional("soundfile", "reading sound files")
    with Path(path).expanduser().open("rb") as file:
        try:
            return soundfile.read(file, dtype="float32")  # type: ignore[no-any-return]
        except soundfile.SoundFileError as error:
            raise ValueError(
                f"cannot read the sound {path}: {getattr(error, 'error_string', error)}"
            ) from error


def _mono(name: str, samples: Array) -> FloatArray:
    if (
        samples.ndim not in (1, 2)
        or not samples.size
        or (samples.ndim == 2 and samples.shape[1] > len(samples))
    ):
        raise ValueError(f"{name} must have the shape (samples,) or (samples, channels), got {samples.shape}")
    if samples.ndim == 2 and samples.shape[1] > _MAX_CHANNELS:
        raise ValueError(
            f"{name} has the shape {samples.shape}, expected (samples, channels) with at most "
            f"{_MAX_CHANNELS} channels. For a batch of clips, pass list(sound)"
        )
    check_values(name, samples)
    values = samples.astype(np.float32, copy=False)
    if samples.dtype.kind in "iu":
        if samples.itemsize > 4:
            raise TypeError(
                f"{name} has 64-bit integers, whose full scale is unknown: pass floats in [-1, 1]"
            )
        values = values / np.float32(2 ** (8 * samples.itemsize - 1)) - (samples.dtype.kind == "u")
    return values if values.ndim == 1 else np.asarray(values.mean(axis=1))


def _choose_fft_size(window: float, rate: float, length: int) -> int:
    """Return the fast FFT size of at least `length` whose bin spacing is nearest to the reference rate's.

    A low band spans only a few bins, so its level would vary with their spacing.
    """
    reference_size = 1 << max(round(window * _REFERENCE_RATE) - 1, 1).bit_length()
    ideal_size = reference_size * rate / _REFERENCE_RATE
    odd_factors = {a * b * c for a, b, c in itertools.combinations_with_replacement((1, 3, 5, 7, 11), 3)}
    sizes = [factor << shift for factor in odd_factors for shift in range(1, 40)]
    return min((size for size in sizes if size >= length), key=lambda size: abs(size - ideal_size))


@lru_cache(maxsize=8)
def _filters(window: float, rate: float, bands: int, highest: float) -> tuple[FloatArray, FloatArray, int]:
    """The Hann window, mel-spaced triangles with a row for each bin up to `highest`, and the FFT size."""
    length = max(round(window * rate), 2)
    size = _choose_fft_size(window, rate, length)
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    frequencies = frequencies[frequencies <= highest]
    edges = 700 * (np.geomspace(1, 1 + highest / 700, bands + 2) - 1)
    triangles = np.array([np.interp(frequencies, edges[at : at + 3], [0, 1, 0]) for at in range(bands)])
    if not triangles.any(axis=1).all():
        raise ValueError(
            f"window={window:g} is too short to resolve bands={bands} up to {highest:g} Hz: use fewer bands "
            "or a longer window"
        )
    taper = np.hanning(length + 1)[:-1]
    return taper.astype(np.float32), (triangles.T * 2 * size / (taper**2).sum()).astype(np.float32), size


def _features(
    samples: FloatArray, window: float, hop: float, filters: tuple[FloatArray, FloatArray, int]
) -> FloatArray:
    """`window` and `hop` are in samples, not rounded, so that the frame count depends on duration alone."""
    taper, triangles, fft_size = filters
    length = len(taper)
    frames = sliding_window_view(
        samples if len(samples) >= length else np.pad(samples, (0, length - len(samples))), length
    )
    # Rounding the duration down to whole samples removed less than one.
    frame_count = max(int((len(samples) + 0.999 - window) / hop), 0) + 1
    starts = (np.arange(frame_count) * hop + 1e-6).astype(int).clip(max=len(frames) - 1)
    power = np.empty((len(starts), triangles.shape[1]), np.float32)
    # NumPy transforms several frames at once only if it need not pad them.
    padded = np.zeros((min(len(starts), _FRAMES_AT_ONCE), fft_size), np.float32)
    for first in range(0, len(starts), _FRAMES_AT_ONCE):
        part = slice(first, first + _FRAMES_AT_ONCE)
        tapered = padded[: len(starts[part])]
        np.multiply(frames[starts[part]], taper, out=tapered[:, :length])
        spectrum = np.fft.rfft(tapered, norm="forward")  # without which NumPy computes in float64
        spectrum = spectrum[:, : len(triangles)]
        power[part] = (spectrum.real**2 + spectrum.imag**2) @ triangles
    np.log(power + np.float32(_FLOOR), out=power)
    return power
