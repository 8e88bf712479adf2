"""Fine-tune SmolLM2-135M with a receipt's winning step: python finetune.py RECEIPT TEXT_FILE OUT_FOLDER"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_receipts.optim import Batch, TrainStep

receipt, text, out, name = *sys.argv[1:], "HuggingFaceTB/SmolLM2-135M"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = torch.tensor(AutoTokenizer.from_pretrained(name)(Path(text).read_text("utf-8-sig")[:100_000]).input_ids)
held_out, *batches = ids.unfold(0, 256, 256).split(2)[:21]
print("held-out loss before:", model(held_out, labels=held_out).loss.item())
step = TrainStep.from_receipt(model, receipt)
for number, batch in enumerate(batches):
    step.step(Batch.of(batch), lr=1e-4 * (1 - number / len(batches)))
step.copy_to(model).save_pretrained(out)
print("held-out loss after:", AutoModelForCausalLM.from_pretrained(out)(held_out, labels=held_out).loss.item())
