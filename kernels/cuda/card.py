"""What the launchers know of the card they run on."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may ask for


# For tensors that are on no card: under Triton's interpreter, and when compiling ahead of time.
STAND_IN = Card(capability=90, multiprocessors=132, shared_memory=227 * 1024)


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return STAND_IN
    card = torch.cuda.get_device_properties(device)
    shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]  # not in the stubs
    return Card(10 * card.major + card.minor, card.multi_processor_count, shared_memory)
