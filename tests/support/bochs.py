"""Runs machine code on a Sapphire Rapids that Bochs emulates, without an operating system."""

import os
import shutil
import subprocess
import sys

BOCHS = shutil.which("bochs", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
MARK = "OUTPUT:"
BOOT = """
.section .rom, "ax"  # 64 KiB that end at 1 MiB
.code16
boot:
    lgdtl %cs:table_pointer - boot
    mov $0x40620, %eax  # PAE, SSE and XSAVE
    mov %eax, %cr4
    mov $pages, %eax
    mov %eax, %cr3
    mov $0xC0000080, %ecx  # long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80000033, %eax  # protection and paging
    mov %eax, %cr0
    ljmpl $8, $start
table_pointer:
    .word 15
    .long segments
.org 0xFFF0  # where a processor begins
    ljmp $0xF000, $0
.org 0x10000

.data
.balign 4096
pages:  # the first GiB is mapped to itself
    .quad pages + 4096 + 3
    .fill 511, 8, 0
    .quad 0x83
    .fill 511, 8, 0
segments:
    .quad 0, 0x00209A0000000000
farewell:
    .ascii "Shutdown"
{inputs}
mark:
    .ascii "{mark}"
mark_end:
output = 0x200000  # outside the image, of which Bochs loads only 128 KiB

.text
.code64
.globl start
start:
    mov $0x90000, %rsp
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0x600E7, %eax  # the registers of AVX-512 and of AMX
    xsetbv
{calls}
    mov $0xE9, %dx  # Bochs prints what is written to this port
    mov $mark, %rsi
    mov $mark_end - mark, %ecx
    rep outsb
    mov $output, %rsi
    mov ${output_bytes}, %ecx
    rep outsb
    mov $0x8900, %dx
    mov $farewell, %rsi
    mov $8, %ecx
    rep outsb
"""
CONFIGURATION = """
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=32, host=32
romimage: file=rom.bin
vgaromimage: file=vga.bin
optramimage1: file=ram.bin, address=0x100000
display_library: term
sound: driver=dummy
port_e9_hack: enabled=1
panic: action=fatal
log: bochs.log
"""


def run_in_bochs(folder, assembly, function, calls, inputs, output_bytes):
    """Call a C function of `assembly` with each list of eight arguments, and return the output's bytes.

    An argument is an expression for the assembler, in which `output` and each name in `inputs` is an address.
    """
    for name, content in inputs.items():
        (folder / name).write_bytes(content)
    included = "\n".join(f'.balign 64\n{name}: .incbin "{name}"' for name in inputs)
    made = "\n".join(line for arguments in calls for line in _call(function, arguments))
    (folder / "boot.s").write_text(BOOT.format(inputs=included, calls=made, mark=MARK, output_bytes=output_bytes))
    # Bochs 3.0 scales a short displacement of this instruction wrongly, so it gets the long encoding.
    (folder / "code.s").write_text(assembly.replace("\tvdpbf16ps", "\t{disp32} vdpbf16ps"))
    (folder / "vga.bin").write_bytes(b"\x55\xaa\x01".ljust(512, b"\0"))  # an empty one
    (folder / "bochsrc").write_text(CONFIGURATION)
    places = ["-Ttext=0x100000", "--section-start=.rom=0xF0000"]
    for command in (
        ["as", "--noexecstack", "-o", "boot.o", "boot.s"],
        ["as", "-o", "code.o", "code.s"],
        # Numba's wrappers name Python's functions, for errors that a kernel never raises.
        ["ld", "-e", "start", *places, "--unresolved-symbols=ignore-all", "-o", "all", "boot.o", "code.o"],
        ["objcopy", "-O", "binary", "-j", ".rom", "all", "rom.bin"],
        ["objcopy", "-O", "binary", "-R", ".rom", "all", "ram.bin"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    environment = os.environ | {"TERM": "dumb"}
    done = subprocess.run(
        [BOCHS, "-q", "-f", "bochsrc"], cwd=folder, env=environment, input=b"", capture_output=True, timeout=60
    )
    _, found, rest = done.stdout.partition(MARK.encode())
    assert found, done.stderr.decode() + (folder / "bochs.log").read_text()[-3000:]
    return rest[:output_bytes]


def _call(function, arguments):
    yield from (f"pushq ${argument}" for argument in reversed(arguments))
    yield from (f"pop %{register}" for register in ("rdi", "rsi", "rdx", "rcx", "r8", "r9"))
    yield from (f'call "{function}"', "add $16, %rsp")
