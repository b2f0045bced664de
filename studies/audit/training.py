"""An ordinary training script for a pretrained model. It knows nothing of the audit."""

import argparse
import hashlib
import json
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.append(str(Path(__file__).parents[2]))
from studies.audit.faults import FAULTS


def language_model(small: bool) -> tuple[Any, dict[str, Any], Any]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = (Path(__file__).parents[2] / "docs/method.md").read_text(encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text[:3000])["input_ids"]
    rows, length = (2, 33) if small else (4, 128)
    ids = torch.tensor(tokens[: rows * length]).view(rows, length)
    mask = torch.ones_like(ids)
    mask[0, -length // 4 :] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return model, batch, partial(torch.optim.AdamW, lr=1e-4)


def image_model(small: bool) -> tuple[Any, dict[str, Any], Any]:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    count, size = (2, 64) if small else (8, 224)
    images = torch.nn.functional.interpolate(torch.randn(count, 3, 16, 16), size, mode="bicubic")
    batch = {"pixel_values": images, "labels": torch.randint(1000, (count,))}
    return (
        model,
        batch,
        partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4, foreach=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=("gpt", "resnet"))
    parser.add_argument("mode", choices=("float32", "autocast", "standin"))
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    device = "npu" if given.mode == "standin" else "cpu"
    torch.manual_seed(0)
    model, batch, build = {"gpt": language_model, "resnet": image_model}[given.model](
        bool(given.fault)
    )
    model, batch = model.to(device).train(), {name: x.to(device) for name, x in batch.items()}
    optimizer = build(model.parameters())
    kept = given.fault and FAULTS[given.fault].plant(model, device)  # noqa: F841
    start = time.perf_counter()
    for _ in range(1 if given.fault else given.steps):
        with torch.autocast(device, torch.bfloat16, enabled=given.mode == "autocast"):
            loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    seconds, digest = (
        time.perf_counter() - start,
        hashlib.sha256(torch.get_rng_state().numpy().data),
    )
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy())
    print(json.dumps({"seconds": seconds, "memory": memory, "digest": digest.hexdigest()}))


if __name__ == "__main__":
    main()
