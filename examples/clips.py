"""The clip that both speech examples use: a WAV file, or a sentence spoken by espeak-ng."""

import io
import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch

RATE = 16_000
PCM, FLOAT, EXTENSIBLE = b"\x01\x00", b"\x03\x00", b"\xfe\xff"  # a WAV's format tags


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
        content = bytearray(Path(path).read_bytes())
        # `wave` takes only the PCM tag, and many tools write floats, or an extensible header for 24 bits.
        at = content.find(b"fmt ") + 8
        tag = content[at + 24 : at + 26] if content[at : at + 2] == EXTENSIBLE else content[at : at + 2]
        if tag in (PCM, FLOAT):
            content[at : at + 2] = PCM
        with wave.open(io.BytesIO(content)) as file:
            channels, width, rate = file.getparams()[:3]
            data = file.readframes(file.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"Cannot read {path} as a WAV ({error!r}). Convert it: ffmpeg -i FILE -ac 1 -ar {RATE} clip.wav")
    frames = len(data) // (channels * width)
    if frames < rate / 10 or not rate:
        sys.exit(f"{path} holds under 0.1 s of sound")
    raw = np.frombuffer(data, np.uint8, frames * channels * width).reshape(frames, channels, width)
    if tag == FLOAT:
        high = raw.view(f"<f{width}")[..., 0] * 128.0
    else:  # the top two bytes of a little-endian sample of any width; only 8-bit samples are unsigned
        high = raw[..., 0] - 128.0 if width == 1 else raw[..., -1].view(np.int8) + raw[..., -2] / 256
    # Cutting or padding the spectrum resamples without aliasing.
    length = round(frames * RATE / rate)
    samples = np.fft.irfft(np.fft.rfft(high.mean(1) / 128), length) * length / frames
    return torch.from_numpy(samples).float()
