"""Load a model on a back end and run steps on it."""

from pathlib import Path

from headrace.engine.models.layers import load_model
from headrace.engine.models.shapes import shapes_of
from headrace.engine.models.spec import Report
from headrace.engine.models.weights import Checkpoint
from headrace.engine.worker.cpu_executor import CpuExecutor
from headrace.engine.worker.cuda_executor import CudaExecutor
from headrace.engine.worker.cuda_memory import GpuMemory
from headrace.engine.worker.devices import choose_device, ignored_settings, open_back_end
from headrace.engine.worker.executor import Executor, Pending
from headrace.engine.worker.protocol import Load, Ready, Sampled, Step
from headrace.kernels.interface import BLOCK_SIZE
from headrace.kernels.selftest import checked


class Runner:
    """Keeps nothing from step to step but the KV pool and the last step's samples.

    A step holds at most `ready.max_batch_tokens` tokens, and no more rows or samples than that or `max_running`.
    """

    def __init__(self, load: Load, report: Report) -> None:
        settings, spec = load.settings, load.decoder
        checkpoint = Checkpoint(Path(load.folder), report)
        report("preparing kernels")
        device = choose_device(settings)
        self._executor: Executor
        if device.type == "cpu":
            kernels, self.self_test = checked(open_back_end(settings, spec, device), shapes_of(spec), report)
            model = load_model(kernels, spec, checkpoint, load.max_model_len)
            self._executor = CpuExecutor(load, kernels, model, report)
        else:
            memory = GpuMemory(device)
            with memory.needed_for("the self-test"):
                kernels, self.self_test = checked(open_back_end(settings, spec, device), shapes_of(spec), report)
            with memory.needed_for("the weights"):
                model = load_model(kernels, spec, checkpoint, load.max_model_len)
            self._executor = CudaExecutor(load, kernels, model, memory, report, can_capture=self.self_test.can_capture)

        executor = self._executor
        self.decoder = executor.decoder
        self.ready = Ready(
            device=str(device),
            kernels=kernels.name,
            num_blocks=executor.num_blocks,
            block_size=BLOCK_SIZE,
            max_batch_tokens=executor.max_batch_tokens,
            steps_in_flight=executor.steps_in_flight,
            warnings=(*ignored_settings(settings, device), *self.self_test.warnings, *executor.warnings),
            deterministic=self.self_test.is_deterministic,
        )

    def launch(self, step: Step) -> Pending:
        """At most `ready.steps_in_flight` steps may be launched and not yet waited for."""
        return self._executor.launch(step)

    def run(self, step: Step) -> Sampled:
        return self.launch(step)()

    def progress(self) -> int:
        """Changes while a step advances. Any thread may ask."""
        return self._executor.progress()
