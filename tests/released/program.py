"""The outside program of the command fixtures: `program.py KIND STEPS LOSS_OFFSET`."""

import json
import sys
import time


def say(**line):
    print(json.dumps(line), flush=True)


kind, steps, offset = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
for step in range(steps):
    began = time.perf_counter()
    time.sleep(0.002)
    if kind == "training":
        work = {"tokens": 64, "loss": 4 / (1 + step) + offset, "output": step}
    elif kind == "silent":
        work = {"tokens": 64}
    else:
        say(start=True)
        for _ in range(3):
            time.sleep(0.002)
            say(packet=True)
        work = {"audio_seconds": 0.5, "text": "the train left at " + ("eleven" if offset else "seven")}
    say(**work, seconds=time.perf_counter() - began)
