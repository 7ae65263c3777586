import pytest
from gpu_check.sizes import Model
from many_cores import main, steps
from many_cores.model import Machine, Op

MACHINE = Machine(node_gb_per_s=100, two_node_gain=1.5, move_ns=100, far_move_ns=200, reader_ns=10, core_gb_per_s=10)


@pytest.mark.parametrize(
    ("op", "cores", "nodes", "microseconds"),
    [
        (Op("lone", 1, 1, 5e-6, 10**6, 10**6), 64, 1, 5),
        (Op("few tasks", 1, 3, 300e-6, 0, 0), 64, 1, 1.9 + 0.64 + 100),
        (Op("uneven", 1, 17, 170e-6, 0, 0), 16, 1, 1.3 + 0.16 + 20),
        (Op("wide input", 1, 2, 20e-6, 0, 100_000), 2, 1, 0.5 + 0.02 + 5 + 10),
        (Op("reads", 1, 640, 640e-6, 3 * 10**6, 0), 64, 1, 1.9 + 0.64 + 30),
        (Op("reads", 1, 640, 640e-6, 3 * 10**6, 0), 64, 2, 3.8 + 0.64 + 20),
    ],
)
def test_an_op_takes_its_hand_over_and_then_the_longer_of_computing_and_reading(op, cores, nodes, microseconds):
    op = op._replace(repeats=3, tasks={cores: op.tasks})
    assert MACHINE.step_seconds([op], cores, nodes) == pytest.approx(3e-6 * microseconds)


def total(ops, field):
    """Touching KV pages is one op with a task for each layer that was built."""
    ops = [op._replace(tasks=op.tasks[3]) for op in ops if op.name != "touch_blocks"]
    return sum(op.repeats * getattr(op, field) for op in ops)


def test_a_few_layers_stand_for_the_whole_model(monkeypatch):
    shape = Model("small", 9, 64, 128, 4, 2, 16, 256, 8192, is_tied=True)
    whole = steps.Bench(shape).time_ops([1, 3])
    monkeypatch.setattr(steps, "LEAST_BUILT_BYTES", 1)
    bench = steps.Bench(shape)
    part = bench.time_ops([1, 3])
    for name in steps.STEPS:
        assert len(part[name]) < len(whole[name]) / 2
        for field in ("tasks", "memory_bytes", "input_bytes"):
            assert total(part[name], field) == total(whole[name], field) > 0
    layer = [op.name for op in part["decode 1"] if op.repeats == 8]
    assert (len(layer), layer.index("attend")) == (len(main.LAYER_OPS), main.LAYER_OPS.index("attention"))
    assert "3 threads" in main.measured_table(part, {3: bench.time_steps(3)}, MACHINE, 2)


def test_a_layer_of_a_small_model_has_a_task_for_each_of_many_threads(monkeypatch):
    monkeypatch.setattr(steps, "LEAST_BUILT_BYTES", 1)
    monkeypatch.setattr(steps, "REPEATS", 1)
    for name, ops in steps.Bench(Model("narrow", 2, 512, 1024, 8, 2, 64, 512, 8192)).time_ops([1, 16]).items():
        matmuls = [op for op in ops if op.name.endswith("linear")]
        assert min(op.tasks[16] for op in matmuls) >= 16, name
        assert sum(op.tasks[1] for op in matmuls) <= sum(op.tasks[16] for op in matmuls)
