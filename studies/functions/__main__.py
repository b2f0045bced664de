"""`python -m studies.functions [STUDY ...]`

The studies are catches, sharpness, losses_and_layers, themselves, forms, decompositions and
libraries.
"""

import sys

import torch

from studies.functions import of_torch, of_vision_and_audio, sharpness
from studies.functions.catches import count_catches
from studies.functions.other_forms import other_forms
from studies.functions.pairs import Pair, verdict
from studies.functions.reproductions import REPRODUCTIONS


def _libraries() -> dict[str, Pair]:
    of_vision_and_audio.without_compiled_parts()  # transformers imports torchvision.
    from studies.functions import of_libraries  # The other studies need neither library.

    return of_libraries.of_transformers() | of_libraries.of_liger()


_COUNTS = {
    "catches": count_catches,
    "sharpness": sharpness.print_table,
    "losses_and_layers": of_vision_and_audio.print_verdicts,
}
_STUDIES = {
    "themselves": of_torch.themselves,
    "forms": other_forms,
    "decompositions": of_torch.decompositions,
    "libraries": _libraries,
}


def _only_confirmed_failures(study: str) -> bool:
    pairs, passed, confirmed = _STUDIES[study](), 0, 0
    for name, pair in pairs.items():
        verdicts = (verdict(pair, dtype) for dtype in ("float32", "bfloat16"))
        messages = [message for outcome, message in verdicts if outcome != "pass"]
        passed += not messages
        if messages:
            shown = REPRODUCTIONS[name]() if name in REPRODUCTIONS else None
            confirmed += shown is not None
            print(
                f"\n{name}", *messages, f"Without gradgauge: {shown or 'NOT CONFIRMED'}", sep="\n"
            )
    print(f"\n{study}: of {len(pairs)}, {passed} pass and {confirmed} have a confirmed fault")
    return passed + confirmed == len(pairs)


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    sound = [
        _COUNTS[name]() if name in _COUNTS else _only_confirmed_failures(name)
        for name in names or [*_COUNTS, *_STUDIES]
    ]
    sys.exit(not all(sound))


if __name__ == "__main__":
    main(sys.argv[1:])
