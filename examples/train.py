"""A plain Transformers training loop, which knows nothing of receipts. `example-training` reads its log."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's own language reference")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fused", action="store_true", help="AdamW in one kernel: the optimization under test")
    parser.add_argument("--bf16", action="store_true", help="mixed precision")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    size = args.batch_size * args.seq_len
    if len(ids) < size:
        sys.exit(f"The text has {len(ids)} tokens, and one batch takes {size}")
    batches = ids[: len(ids) // size * size].view(-1, args.batch_size, args.seq_len)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=args.fused or None)
    for step in range(args.steps):
        batch = batches[step % len(batches)].to(args.device)
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=args.bf16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: {batch.numel()} tokens, loss {loss.item():.5f}")  # item() waits for the device


if __name__ == "__main__":
    main()
