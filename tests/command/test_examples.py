"""The shipped examples, run in this process with the argument lists that their configs give."""

import importlib
import shutil
import struct
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from support import relative_error, small_model

from gpu_receipts.experiments.command.evidence import Vocabulary
from gpu_receipts.experiments.command.launch import EXAMPLES, command_of
from gpu_receipts.experiments.command.lines import from_json, from_pattern
from gpu_receipts.experiments.command.steps import Tally
from gpu_receipts.experiments.families import compose
from gpu_receipts.receipts.gate.outputs import edit_distance
from gpu_receipts.receipts.verify import load

ONCE = "protocol.passes=1", "protocol.warmup_steps=0"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield importlib.import_module
    for name in ("clips", "linears", "stream", "train", "transcribe"):
        sys.modules.pop(name, None)


@pytest.fixture
def tallies(example, monkeypatch, capsys):
    def of(*overrides):
        config, found = compose(overrides), []
        for name, arm in config.arm.items():
            _, script, *words = command_of(config, name).argv
            monkeypatch.setattr(sys, "argv", [script, *words])
            capsys.readouterr()
            example(Path(script).stem).main()
            found.append(tally := Tally(config.unit))
            tally.begin(0.0)
            for at, line in enumerate(capsys.readouterr().out.splitlines()):
                if event := from_pattern(line, arm.pattern) if arm.pattern else from_json(line):
                    tally.add(event, at)
        return found

    return of


def write_wav(path, samples, rate=16_000, width=2, channels=1):
    codes = np.round(samples * 2 ** (8 * width - 1) + 128 * (width == 1)).astype("<i8").repeat(channels)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(codes.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    return str(path)


@pytest.mark.parametrize("name", ["training", "speech", "stream"])
def test_the_committed_receipt_passes_parity_with_the_shipped_commands(name):
    receipt = load(Path(__file__).parents[2] / f"receipts/measured/example-{name}.json")
    timing = [f"protocol.{key}={receipt.config['protocol'][key]}" for key in ("passes", "min_pass_s")]
    shipped = compose([f"experiment=example-{name}", *timing]).stored()
    del shipped["protocol"]["resolution"], shipped["protocol"]["budget_s"]  # format 1 has neither
    assert receipt.config == shipped
    assert [(arm.status, arm.parity.passed) for arm in receipt.arms] == [("ok", True)] * 2
    assert receipt.environment.dirty is False


def test_training_learns_alike_with_either_optimizer(tallies, tmp_path):
    from transformers import ByT5Tokenizer

    small_model(vocab_size=384).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("Round and round. " * 40)
    options = [f"arm.plain.options.model='{tmp_path}'", "+arm.plain.options.lr=0.01"]
    plain, fused = tallies("experiment=example-training", f"inputs.text='{tmp_path}/text.txt'", *options)
    assert [step.work for step in plain.steps] == [128] * 10
    assert plain.losses[-1] < plain.losses[0] / 2
    assert fused.losses == pytest.approx(plain.losses, abs=1e-3)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak the clip")
def test_whisper_hears_the_spoken_sentence_in_both_precisions(tallies, example):
    words = Vocabulary()
    spoken = words.transcript(example("transcribe").SENTENCE)
    for tally in tallies("experiment=example-speech", *ONCE):
        assert edit_distance(words.transcript(*tally.texts), spoken) <= 3
        assert 8 < tally.steps[0].work < 16


def test_the_stream_is_paced_and_its_warm_up_frames_do_not_count(tallies, tmp_path, monkeypatch):
    from transformers import Wav2Vec2Config, Wav2Vec2CTCTokenizer, Wav2Vec2ForCTC

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=4, conv_dim=[8] * 7, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3}')
    Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    clip = write_wav(tmp_path / "a clip.WAV", np.sin(np.arange(5000)) / 2)
    stream, waits = importlib.import_module("stream"), []
    clock = {"perf_counter": staticmethod(lambda: sum(waits)), "sleep": staticmethod(waits.append)}
    monkeypatch.setattr(stream, "time", type("Clock", (), clock))
    overrides = f"arm.parity.options.model='{tmp_path}'", f"inputs.clip='{clip}'"
    parity, fast = tallies("experiment=example-stream", *ONCE, *overrides)
    assert parity.texts == fast.texts != [""]
    for tally in parity, fast:
        (step,) = tally.steps  # four frames of the clip and four of look-ahead
        assert (len(step.packets), step.work, tally.events, len(tally.texts)) == (4, 0.64, 1 + 1 + 4 + 1, 1)
    assert waits == pytest.approx([0, *[0.08] * 7] * 2)


@pytest.mark.parametrize(("rate", "width", "channels"), [(16_000, 2, 1), (8000, 1, 1), (44_100, 3, 2), (48_000, 4, 2)])
def test_any_pcm_wav_gives_the_same_sound(example, tmp_path, rate, width, channels):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    found = example("clips").load(write_wav(tmp_path / "a.wav", tone(rate), rate, width, channels), "")
    assert relative_error(found, torch.from_numpy(tone(16_000))) < (0.01 if width == 1 else 1e-4)


@pytest.mark.parametrize(("dtype", "extensible"), [("<i4", True), ("<f4", False), ("<f8", True)])
def test_float_samples_and_extensible_headers_give_the_same_sound(example, tmp_path, dtype, extensible):
    tone, width, tag = np.sin(np.arange(4000) / 5) / 2, int(dtype[2]), 3 if "f" in dtype else 1
    data = (tone * (2**31 if tag == 1 else 1)).astype(dtype).repeat(2).tobytes()
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else tag, 2, 16_000, 32_000 * width, 2 * width, 8 * width)
    if extensible:
        header += struct.pack("<HHIH", 22, 8 * width, 3, tag) + bytes.fromhex("000000001000800000aa00389b71")
    body = b"WAVEfmt " + struct.pack("<I", len(header)) + header + b"data" + struct.pack("<I", len(data)) + data
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert relative_error(example("clips").load(str(tmp_path / "a.wav"), ""), torch.from_numpy(tone)) < 1e-4


def test_a_clip_that_cannot_be_used_says_what_to_do(example, tmp_path, monkeypatch):
    clips = example("clips")
    (tmp_path / "a.mp3").write_bytes(b"ID3" * 20)
    monkeypatch.setenv("PATH", str(tmp_path))
    empty = write_wav(tmp_path / "a.wav", np.zeros(0))
    for path, cause in (str(tmp_path / "a.mp3"), "ffmpeg"), (empty, "under 0.1 s"), (None, "install espeak-ng"):
        with pytest.raises(SystemExit, match=cause):
            clips.load(path, "a")


def test_without_soundfile_a_speech_arm_is_unsupported_with_the_fix(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(SystemExit) as stop:
        example("clips").load(write_wav(tmp_path / "a.wav", np.zeros(4000)), "")
    assert not stop.value.code
    assert "pip install soundfile" in from_json(capsys.readouterr().out).unsupported


def test_one_large_row_of_input_does_not_spoil_the_others_in_int8(example):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(64, 24), torch.randn(2, 3, 64)
    x[0, 0] *= 1000
    assert 0 < relative_error(example("linears").Int8Linear(linear)(x)[1], linear(x)[1]) < 0.02


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_packed_weights_give_the_same_product(example):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(50, 21), torch.randn(2, 3, 50)
    assert relative_error(example("linears").PackedLinear(linear)(x), linear(x)) < 1e-6
