"""The clip that both speech examples use: a WAV file, or a sentence spoken by espeak-ng."""

import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch

RATE = 16_000


def load(path: str | None, sentence: str) -> torch.Tensor:
    """Mono samples at 16 kHz, from -1 to 1."""
    if path is not None:
        return _read(path)
    if not shutil.which("espeak-ng"):
        sys.exit("There is no clip: install espeak-ng to have one spoken, or add inputs.clip=FILE.wav")
    with tempfile.TemporaryDirectory() as folder:
        spoken = str(Path(folder, "clip.wav"))
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", spoken, sentence], check=True)
        return _read(spoken)


def _read(path: str) -> torch.Tensor:
    try:
        with wave.open(path) as file:
            channels, width, rate = file.getparams()[:3]
            data = file.readframes(file.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"Cannot read {path} as a PCM WAV ({error!r}). Convert it: ffmpeg -i FILE -ac 1 -ar {RATE} clip.wav")
    frames = len(data) // (channels * width)
    if frames < rate / 10 or not rate:
        sys.exit(f"{path} holds under 0.1 s of sound")
    # The top two bytes of a little-endian sample of any width. Only 8-bit samples are unsigned.
    raw = np.frombuffer(data, np.uint8, frames * channels * width).reshape(frames, channels, width)
    high = raw[..., 0] - 128.0 if width == 1 else raw[..., -1].view(np.int8) + raw[..., -2] / 256
    # Cutting or padding the spectrum resamples without aliasing.
    length = round(frames * RATE / rate)
    samples = np.fft.irfft(np.fft.rfft(high.mean(1) / 128), length) * length / frames
    return torch.from_numpy(samples).float()
