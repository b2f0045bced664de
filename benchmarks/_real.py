"""Inputs from real models. They need the extra `real`, and are made once and cached.

The language model is Hugging Face's distilgpt2 (Apache 2.0), distilled from OpenAI's GPT-2. The
control task is the Farama Foundation's Gymnasium CartPole-v1 (Barto, Sutton and Anderson 1983).
"""

import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gradgauge import Inputs, Unavailable, cached

_MODEL, _REVISION = "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"
_TEXT = (
    "The harbour was quiet when the first boats came back. Nobody had expected much of the night, "
    "because the wind had turned twice and the water was colder than it should have been in May. "
    "Yet the nets were heavy, and by six o'clock the market hall was full of ice, crates and "
    "shouting. A buyer from the city walked along the rows with a notebook, asking the price of "
    "everything and paying for very little. Outside, the baker opened her shutters, the school bus "
    "waited at the corner, and two old men argued about whether it would rain before noon. It did "
    "not. By the afternoon the quay had been washed, the engines had cooled, and the town had gone "
    "back to talking about the new bridge, which had been promised for eleven years."
)
_POSITIONS = 64
_POLICY_SAMPLES, _HIDDEN_UNITS, _DISCOUNT = 5000, 32, 0.99


def language_model_logits() -> tuple[Tensor, Tensor]:
    stored = cached(_distilgpt2)
    return stored["logits"], stored["tokens"]


def language_model_parameters(_: torch.Generator) -> Inputs:
    """The pretrained weights, and their gradients for the loss on the text."""
    stored = cached(_distilgpt2)
    return {"weights": stored["weights"], "grads": stored["grads"]}


def policy_gradients() -> tuple[Tensor, Tensor]:
    """For each step: the gradient of log pi(action), and the standardised return that followed."""
    stored = cached(_cartpole)
    return stored["grad_logp"], stored["advantages"]


def _extra(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"real inputs need the extra `real`; {error.name} is missing. In a clone of gradgauge, "
            'run: pip install ".[real]"'
        ) from None


def _distilgpt2() -> Inputs:
    # transformers imports torch-npu wherever it is installed, which crashes without CANN.
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    transformers = _extra("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, revision=_REVISION)
        model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, revision=_REVISION)
    except OSError as error:
        raise Unavailable(f"cannot download {_MODEL}: {str(error).splitlines()[0]}") from None
    tokens = tokenizer(_TEXT, return_tensors="pt").input_ids[0]
    logits = model.float().eval()(tokens[None, :-1]).logits[0]
    torch.nn.functional.cross_entropy(logits, tokens[1:]).backward()
    return {
        "logits": logits.detach()[-_POSITIONS:].clone(),
        "tokens": tokens[-_POSITIONS:].clone(),
        "weights": [param.detach() for param in model.parameters()],
        "grads": [param.grad for param in model.parameters()],
    }


def _cartpole() -> Inputs:
    environment = _extra("gymnasium").make("CartPole-v1")
    generator = torch.Generator().manual_seed(0)
    shapes = ((_HIDDEN_UNITS, 4), (_HIDDEN_UNITS,), (2, _HIDDEN_UNITS), (2,))
    policy = [0.3 * torch.randn(shape, generator=generator) for shape in shapes]
    hidden, hidden_bias, output, output_bias = (param.requires_grad_() for param in policy)

    rows, rewards, ends = [], [], []
    observation, _ = environment.reset(seed=0)
    for _ in range(_POLICY_SAMPLES):
        features = torch.tanh(hidden @ torch.as_tensor(observation) + hidden_bias)
        log_policy = (output @ features + output_bias).log_softmax(0)
        action = int(log_policy.exp().multinomial(1, generator=generator))
        rows.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(log_policy[action], policy)])
        )
        observation, reward, fell, timed_out, _ = environment.step(action)
        rewards.append(float(reward))
        ends.append(fell or timed_out)
        if ends[-1]:
            observation, _ = environment.reset()

    returns, later = torch.empty(_POLICY_SAMPLES), 0.0
    for step in reversed(range(_POLICY_SAMPLES)):
        later = rewards[step] + (0 if ends[step] else _DISCOUNT * later)
        returns[step] = later
    return {
        "grad_logp": torch.stack(rows),
        "advantages": (returns - returns.mean()) / returns.std(),
    }
