"""Compiles the integer tile for a processor that is not here. The target is fixed at import, so this is a script.

Arguments: a machine, its features, and optionally a folder in which to link the tiles and run them under qemu.
Prints JSON: for each GGUF type its assembly, or how far its results are from the right ones.
"""

import json
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from llvmlite import binding, ir
from numba.core import config

MACHINE, FEATURES, *FOLDER = sys.argv[1:]
with mock.patch.object(platform, "machine", lambda: MACHINE), mock.patch.object(config, "CPU_FEATURES", FEATURES):
    from headrace.kernels.cpu import target

from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS  # noqa: E402
from headrace.kernels.cpu.codegen.emit import I8, I64  # noqa: E402
from headrace.kernels.cpu.codegen.integer_tile import RECORD_BYTES, emit_tile  # noqa: E402
from headrace.kernels.cpu.ops.integer_packing import pack_integers  # noqa: E402
from headrace.kernels.cpu.pages import Arena  # noqa: E402
from support.gguf_files import random_layer  # noqa: E402

ROWS, INPUTS, PANELS = 5, 512, 3
# Two system calls, in place of a C library.
WRITE_AND_EXIT = ".globl write_and_exit\nwrite_and_exit: mov x8, 64; svc 0; mov x0, 0; mov x8, 93; svc 0\n"


def module_with_tile(kind):
    module = ir.Module()
    tile = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 9), "tile")
    builder = ir.IRBuilder(tile.append_basic_block("entry"))
    emit_tile(builder, INTEGER_FORMATS[kind], tile.args)
    builder.ret_void()
    return module, tile


def compiled(module):
    machine = binding.Target.from_triple(f"{MACHINE}-unknown-linux-gnu").create_target_machine(features=FEATURES)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return machine, parsed


def assembly(kind):
    machine, parsed = compiled(module_with_tile(kind)[0])
    return machine.emit_assembly(parsed)


def error_under_qemu(kind):
    weight, values = random_layer(kind, PANELS * target.PANEL, INPUTS)
    matrix, (module, tile) = pack_integers([weight], Arena()), module_with_tile(kind)
    codes = torch.randint(-127, 128, (INPUTS // 32, ROWS, 32), dtype=torch.int8, generator=torch.manual_seed(0))
    halves = codes.view(-1, ROWS, 2, 16).sum(-1).float()
    fields = torch.cat([torch.full_like(halves[..., :1], 1 / 64), halves.sum(-1, keepdim=True), halves], dim=-1)
    records = torch.cat([codes.view(torch.uint8), fields.view(torch.uint8)], dim=-1)
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start").append_basic_block())

    def address(name, tensor):
        data = bytearray(tensor.numpy().tobytes())
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        variable.initializer, variable.align = ir.Constant(variable.value_type, data), 16
        return builder.ptrtoint(variable, I64)

    zeros = torch.zeros(PANELS, ROWS, target.PANEL)
    sums, inputs, weights = address("sums", zeros), address("records", records), address("weights", matrix.weights)
    sizes = map(I64, (matrix.panel_bytes, PANELS, 0, INPUTS // 32))
    builder.call(tile, [inputs, I64(ROWS * RECORD_BYTES), I64(ROWS), weights, *sizes, sums])
    finish = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), "write_and_exit")
    builder.call(finish, [I64(1), sums, I64(zeros.nbytes)])
    builder.unreachable()

    (machine, parsed), program = compiled(module), Path(*FOLDER, kind)
    program.with_suffix(".o").write_bytes(machine.emit_object(parsed))
    subprocess.run(
        ["aarch64-linux-gnu-as", "-o", program.with_name("end.o")], input=WRITE_AND_EXIT.encode(), check=True
    )
    subprocess.run(["aarch64-linux-gnu-ld", "-o", kind, f"{kind}.o", "end.o"], cwd=program.parent, check=True)
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", program])
    ours = torch.frombuffer(bytearray(output), dtype=torch.float32).view_as(zeros).transpose(0, 1).flatten(1)
    return (ours - codes.transpose(0, 1).flatten(1) / 64 @ values.T).abs().max().item()


binding.initialize_all_targets()
binding.initialize_all_asmprinters()
print(json.dumps({kind: error_under_qemu(kind) if FOLDER else assembly(kind) for kind in INTEGER_FORMATS}))
