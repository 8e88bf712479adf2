"""The clip that both speech examples use: a WAV file, or a sentence spoken by espeak-ng."""

import json
import shutil
import subprocess
import sys
import tempfile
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
        import soundfile
    except (ImportError, OSError):  # OSError: its C library is missing
        print(json.dumps({"unsupported": "soundfile does not load; run: pip install soundfile"}))
        sys.exit()
    try:
        sound, rate = soundfile.read(path, always_2d=True)  # [frames, channels]
    except soundfile.SoundFileError as error:
        sys.exit(f"Cannot read {path} ({error}). Convert it: ffmpeg -i FILE -ac 1 -ar {RATE} clip.wav")
    if len(sound) < rate / 10:
        sys.exit(f"{path} holds under 0.1 s of sound")
    # Cutting or padding the spectrum resamples without aliasing.
    length = round(len(sound) * RATE / rate)
    samples = np.fft.irfft(np.fft.rfft(sound.mean(1)), length) * length / len(sound)
    return torch.from_numpy(samples).float()
