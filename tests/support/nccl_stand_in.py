"""NCCL for the stand-in for torch.cuda: gloo, with each collective taking its turn in the card's queue or graph."""

from functools import partial
from types import SimpleNamespace

from support.cuda_stand_in import current_card

COLLECTIVES = ("all_reduce", "all_to_all_single", "all_gather_single", "all_gather_into_tensor")


def queue_collectives(ranks):
    """Takes the module `headrace.engine.worker.ranks`."""
    from support.cuda_stand_in_card import Misuse, gpu_of, plain_torch

    real = ranks.distributed

    def init_process_group(backend, *, device_id, **options):
        if backend != "nccl" or device_id.index != current_card().thread.gpu:
            raise Misuse(f"a rank on GPU {current_card().thread.gpu} asked for {backend} on {device_id}")
        with plain_torch():
            real.init_process_group("gloo", **options)

    def submit(collective, *tensors):
        card = current_card()
        if not all(gpu_of(tensor) == card.thread.gpu and tensor.is_contiguous() for tensor in tensors):
            raise Misuse("NCCL takes contiguous tensors on the rank's own GPU")
        card.submit(collective, *tensors)

    queued = {name: partial(submit, getattr(real, name)) for name in COLLECTIVES if hasattr(real, name)}
    ranks.distributed = SimpleNamespace(**vars(real) | queued | {"init_process_group": init_process_group})
