"""Fine-tune SmolLM2-135M with a receipt's winning step: python finetune.py RECEIPT TEXT_FILE OUT_FOLDER"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from gpu_receipts.optim import Batch, TrainStep

receipt, text, out = sys.argv[1:] if len(sys.argv) == 4 else sys.exit(__doc__)
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
ids = tokenizer(Path(text).read_text("utf-8-sig")[:100_000], return_tensors="pt").input_ids[0]
held_out, *batches = ids.unfold(0, 256, 256).split(2)[:21] if len(ids) >= 768 else sys.exit("needs 768 tokens of text")
print("held-out loss before:", model(held_out, labels=held_out).loss.item())
step = TrainStep.from_receipt(model, receipt)
for number, batch in enumerate(batches):
    step.step(Batch.of(batch), lr=1e-4 * (1 - number / len(batches)))
step.copy_to(model).save_pretrained(out)
print("held-out loss after:", AutoModelForCausalLM.from_pretrained(out)(held_out, labels=held_out).loss.item())
