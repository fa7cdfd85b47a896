"""A script that saves a checkpoint's logits, from transformers: FOLDER IDS.npy LOGITS.npy."""

import importlib
import sys

import numpy as np

if __name__ == "__main__":
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    folder, ids, output = sys.argv[1:]
    # In its own type, its weights stay in their file.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", use_safetensors=True, trust_remote_code=False
    )
    with torch.no_grad():
        np.save(output, model(torch.from_numpy(np.load(ids))).logits.float().numpy())
