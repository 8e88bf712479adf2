"""Feed a clip to wav2vec 2.0 as a microphone would, in frames of 80 ms. Measured by `example-stream`.

Every CHUNK frames in give one packet out: the letters of the frames LOOK_AHEAD before them.
"""

import argparse
import json
import time

import clips
import linears
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer, Wav2Vec2ForCTC

SENTENCE = "The children watched the river from the window of the morning train."
FRAME = 1280  # samples
FRAME_SECONDS = FRAME / clips.RATE
WARMUP_FRAMES = 2
CHUNK = 2  # frames
LOOK_BACK, LOOK_AHEAD = 8, 4  # frames of context; the model keeps no state, so it reads them again each time
LETTERS = FRAME // 320  # the model gives one for every 320 samples
EDGE = 80  # and looks at 400


class Recognizer:
    def __init__(self, model: Wav2Vec2ForCTC) -> None:
        self.model, self.heard = model, 0
        self.window = torch.zeros((LOOK_BACK + CHUNK + LOOK_AHEAD) * FRAME + EDGE)

    @torch.inference_mode()
    def hear(self, frame: torch.Tensor) -> list[int]:
        """The letters of a chunk, or none while one is still filling."""
        self.window, self.heard = torch.cat([self.window[FRAME:], frame]), self.heard + 1
        if self.heard % CHUNK:
            return []
        normalized = F.layer_norm(self.window, self.window.shape, eps=1e-7)
        logits = self.model(normalized[None].to(self.model.dtype)).logits[0]
        return logits[LOOK_BACK * LETTERS :][: CHUNK * LETTERS].argmax(-1).tolist()


def say(**line: object) -> None:
    print(json.dumps(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--clip", help="a WAV file; by default espeak-ng speaks one")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("--fold-weight-norm", action="store_true", help="normalize the weights once, not every frame")
    parser.add_argument("--pack-weights", action="store_true", help="lay the weights out for oneDNN once")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()
    if args.pack_weights and not torch.backends.mkldnn.is_available():
        return say(unsupported="this build of torch has no oneDNN")

    audio = clips.load(args.clip, SENTENCE)
    frames = F.pad(audio, (0, -len(audio) % (CHUNK * FRAME) + LOOK_AHEAD * FRAME)).view(-1, FRAME)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Wav2Vec2ForCTC.from_pretrained(args.model, dtype=torch.float32, attn_implementation=args.attention).eval()
    if args.fold_weight_norm:
        torch.nn.utils.parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    model.to(getattr(torch, args.dtype))
    if args.pack_weights:
        linears.replace(model, linears.PackedLinear)

    for _ in range(args.repeat):
        recognizer = Recognizer(model)
        for _ in range(WARMUP_FRAMES):
            if recognizer.hear(torch.zeros(FRAME)):
                say(packet=True)
        say(start=True)  # the packets before this line do not count
        start, busy, letters = time.perf_counter(), 0.0, []
        for number, frame in enumerate(frames):
            time.sleep(max(start + number * FRAME_SECONDS - time.perf_counter(), 0))  # a slow model falls behind
            began = time.perf_counter()
            packet = recognizer.hear(frame)
            busy += time.perf_counter() - began
            if packet:
                letters += packet
                say(packet=True)
        say(audio_seconds=len(frames) * FRAME_SECONDS, seconds=busy, text=tokenizer.decode(letters))


if __name__ == "__main__":
    main()
