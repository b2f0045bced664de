"""Training DistilGPT2 with Hugging Face's Trainer, with Lightning or with a plain loop.

It knows nothing of gradgauge. Dropout is on, and each batch is padded to its own longest row.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

_NAME, _BATCH, _STEPS, _RATE = "distilbert/distilgpt2", 8, 2, 5e-5


def _rows() -> list[list[int]]:
    text = (Path(__file__).parents[2] / "docs/method.md").read_text(encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(_NAME)(text[:3000])["input_ids"]
    return [tokens[32 * n : 32 * n + 8 + 11 * n % 25] for n in range(_BATCH * _STEPS)]


def _collate(rows: list[list[int]]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
    return {
        "input_ids": labels.clamp_min(0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def with_the_trainer(model: Any, given: argparse.Namespace) -> None:
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=_BATCH // given.accumulate,
        gradient_accumulation_steps=given.accumulate,
        gradient_checkpointing=given.checkpointed,
        bf16=given.autocast,
        optim="adamw_torch_fused" if given.fused else "adamw_torch",
        max_steps=_STEPS,
        learning_rate=_RATE,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(model, arguments, _collate, _rows()).train()


def with_lightning(model: Any, given: argparse.Namespace) -> None:
    import lightning

    class Task(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return _loss(self.model, batch, given.accumulate)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), _RATE, fused=given.fused)

    rows: Any = _rows()
    batches = torch.utils.data.DataLoader(rows, _BATCH // given.accumulate, collate_fn=_collate)
    lightning.Trainer(
        accelerator="cpu",
        max_steps=_STEPS,
        accumulate_grad_batches=given.accumulate,
        precision="bf16-mixed" if given.autocast else "32-true",
        gradient_clip_val=1.0,
        barebones=True,
    ).fit(Task(), batches)


def with_a_loop(model: Any, given: argparse.Namespace) -> None:
    optimizer, rows = torch.optim.AdamW(model.parameters(), _RATE), _rows()
    for step in range(_STEPS):
        optimizer.zero_grad()
        _loss(model, _collate(rows[step * _BATCH :][:_BATCH]), 1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _loss(model: Any, batch: dict[str, torch.Tensor], parts: int) -> Any:
    """Every token has the same weight, once the trainer has divided by the number of parts."""
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.float()
    pair = logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return torch.nn.functional.cross_entropy(*pair, reduction="sum") / (128 / parts)


def main() -> None:
    trainers = {"trainer": with_the_trainer, "lightning": with_lightning, "loop": with_a_loop}
    parser = argparse.ArgumentParser()
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("--accumulate", type=int, default=1)
    for flag in ("--checkpointed", "--autocast", "--fused", "--eager"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    attention = "eager" if given.eager else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(_NAME, attn_implementation=attention)
    if given.checkpointed:
        model.gradient_checkpointing_enable()
    trainers[given.trainer](model.train(), given)


if __name__ == "__main__":
    main()
