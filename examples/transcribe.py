"""Transcribe one clip again and again with Whisper, in fp32 or in int8. Measured by `example-speech`."""

import argparse
import json
import time

import clips
import linears
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

SENTENCE = (
    "The morning train left the station at seven, and the children watched the river from the window. "
    "After a long day in the city, they came home, had dinner with their parents, and went to sleep."
)
WINDOW = 30 * clips.RATE  # Whisper hears 30 s at a time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--clip", help="a WAV file; by default espeak-ng speaks one")
    parser.add_argument("--language", default="en")
    parser.add_argument("--precision", choices=["fp32", "int8"], default="fp32")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()

    audio = clips.load(args.clip, SENTENCE)
    processor = WhisperProcessor.from_pretrained(args.model)
    model = WhisperForConditionalGeneration.from_pretrained(args.model, dtype=torch.float32).eval()
    if args.precision == "int8":
        linears.replace(model, linears.Int8Linear)

    for _ in range(args.repeat):
        start, pieces = time.perf_counter(), []
        for window in audio.split(WINDOW):
            features = processor(window.numpy(), sampling_rate=clips.RATE, return_tensors="pt").input_features
            ids = model.generate(features, language=args.language, task="transcribe", do_sample=False, num_beams=1)
            pieces += processor.batch_decode(ids, skip_special_tokens=True)
        seconds = time.perf_counter() - start
        print(json.dumps({"audio_seconds": len(audio) / clips.RATE, "seconds": seconds, "text": " ".join(pieces)}))


if __name__ == "__main__":
    main()
