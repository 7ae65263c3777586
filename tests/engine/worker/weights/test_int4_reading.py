"""AWQ and GPTQ layers, from their config and their tensors to a rank's `Int4Weight`."""

import hashlib
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import Quantization, parse_quantization
from headrace.engine.worker.weights.checkpoint import Checkpoint
from headrace.engine.worker.weights.linear import LinearReader, check_fusable, stacked
from headrace.kernels.reference import ReferenceKernels
from support.kernel_cases import noise, random_int4, random_weight, run_linear
from support.quantized import Rounded, pack_layer, quantization_config, round_to_int4

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def reader_of(folder, tensors, method, group_size, report=lambda line: None, **options):
    save_file({f"layer.{part}": tensor.contiguous() for part, tensor in tensors.items()}, folder / "model.safetensors")
    config = {"quantization_config": quantization_config(method, group_size, **options)}
    return LinearReader(Checkpoint(folder, report), parse_quantization(config))


def matrix_of(weight, inputs):
    """What the layer does to each input alone."""
    return run_linear(ReferenceKernels(), torch.eye(inputs), weight).T


def patterned_layer():
    def pattern(rows, columns, limit):
        return (torch.arange(rows * columns).view(rows, columns) ** 2 % 251 % limit).byte()

    scales = (pattern(64, 3, 100) + 1).half() / 1024
    return Rounded(pattern(64, 96, 16), pattern(64, 3, 15) + 1, scales, torch.arange(96) // 32)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (None, None),
        (AWQ, Quantization("awq", 128)),
        (GPTQ | {"dynamic": {}, "lm_head": False}, Quantization("gptq", 128, zero_offset=1)),
        (GPTQ | {"group_size": -1, "desc_act": True}, Quantization("gptq", -1, zero_offset=1, desc_act=True)),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, Quantization("gptq", 128)),
        (GPTQ | {"format": "gptq_v2"}, Quantization("gptq", 128)),
    ],
)
def test_a_config_is_parsed(stored, expected):
    assert parse_quantization({"quantization_config": stored}) == expected


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("awq", "not an object"),
        ({"load_in_4bit": True}, "names no method"),
        ({"quant_method": "hqq"}, "method 'hqq'"),
        (GPTQ | {"bits": 8}, "8 bits"),
        (GPTQ | {"group_size": 16}, "group size 16"),
        (GPTQ | {"group_size": 0}, "group size 0"),
        (GPTQ | {"group_size": "128"}, "group size '128'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "module by module"),
        (GPTQ | {"lm_head": True}, "lm_head"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"zero_point": False}, "without zero points"),
    ],
)
def test_another_quantisation_is_refused_with_the_cause_and_the_way_out(stored, cause):
    with pytest.raises(ModelError, match=f"{cause}.*Use a 4-bit AWQ"):
        parse_quantization({"quantization_config": stored})


def test_the_nibbles_of_an_awq_word_are_interleaved(tmp_path):
    tensors = {
        "qweight": torch.full((32, 1), 0x75316420, dtype=torch.int32),
        "qzeros": torch.zeros(1, 1, dtype=torch.int32),
        "scales": torch.ones(1, 8, dtype=torch.float16),
    }
    weight = reader_of(tmp_path, tensors, "awq", 32).read("layer", (8, 32))
    assert matrix_of(weight, 32).T.tolist() == [list(range(8))] * 32


@pytest.mark.full  # that package is slow to import
def test_awq_words_mean_what_compressed_tensors_takes_them_to(tmp_path):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter as Converter

    layer = patterned_layer()
    tensors = pack_layer(layer, "awq")
    codes, zeros = Converter.reverse_awq_order(*Converter.unpack_awq(tensors["qweight"], tensors["qzeros"], 4), 4)
    theirs = Rounded(codes.T & 15, zeros.T & 15, layer.scales, layer.g_idx).dequantized()
    assert torch.equal(theirs, layer.dequantized())
    assert torch.equal(matrix_of(reader_of(tmp_path, tensors, "awq", 32).read("layer", (64, 96)), 96), theirs)


@pytest.mark.full
def test_gptq_words_packed_by_compressed_tensors_are_read(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    layer = patterned_layer()
    tensors = {  # its packer takes codes from -8 to 7
        "qweight": pack_to_int32(layer.codes.T.char() - 8, 4, packed_dim=0),
        "qzeros": pack_to_int32(layer.zeros.T.char() - 8, 4, packed_dim=1),
        "scales": layer.scales.T,
    }
    weight = reader_of(tmp_path, tensors, "gptq_v2", 32).read("layer", (64, 96))
    assert torch.equal(matrix_of(weight, 96), layer.dequantized())


def test_the_gptq_bytes_that_auto_round_writes_are_read(tmp_path):
    """The digest is of what auto-round 0.16.1 packed for this layer, with `qlinear_torch_zp.QuantLinear.pack`.

    It is recorded because that package would bring datasets, pandas and pyarrow with it.
    """
    layer = patterned_layer()
    tensors = pack_layer(layer, "gptq")
    digest = hashlib.sha256(b"".join(tensors[part].numpy().tobytes() for part in ("qweight", "qzeros", "scales")))
    assert digest.hexdigest() == "1209d574a26347909d1a912975e0253ed7434d06ee4d52761e4f4dc0f9cef0c1"
    weight = reader_of(tmp_path, tensors, "gptq", 32).read("layer", (64, 96))
    assert torch.equal(matrix_of(weight, 96), layer.dequantized())


@pytest.mark.parametrize(("method", "zero"), [("gptq", 16), ("gptq_v2", 15)])
def test_only_the_first_gptq_format_stores_a_zero_less_one(tmp_path, method, zero):
    tensors = pack_layer(patterned_layer(), method) | {"qzeros": torch.full((3, 8), -1, dtype=torch.int32)}
    assert reader_of(tmp_path, tensors, method, 32).read("layer", (64, 96)).zeros.unique().tolist() == [zero]


@pytest.mark.parametrize("ranks", [1, 2, 4, 7])
@pytest.mark.parametrize(("inputs", "group_size"), [(384, 128), (600, 64), (104, -1)])
@pytest.mark.parametrize(
    ("method", "options"), [("awq", {}), ("gptq", {"sym": True}), ("gptq", {"desc_act": True}), ("gptq_v2", {})]
)
def test_the_slices_of_the_ranks_make_up_the_layer(tmp_path, method, options, inputs, group_size, ranks):
    layer, bias = round_to_int4(noise(40, inputs), group_size, **options), noise(40).half()
    reader = reader_of(tmp_path, pack_layer(layer, method) | {"bias": bias}, method, group_size, **options)

    def parts(total):
        return [range(*edges) for edges in pairwise(total * rank // ranks for rank in range(ranks + 1))]

    by_inputs = [matrix_of(reader.read("layer", (40, inputs), inputs=part), len(part)) for part in parts(inputs)]
    assert torch.equal(torch.cat(by_inputs, dim=1), layer.dequantized())
    by_outputs = stacked([reader.read("layer", (40, inputs), outputs=part, bias=True) for part in parts(40)])
    torch.testing.assert_close(matrix_of(by_outputs, inputs), layer.dequantized() + bias[:, None])


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("part", [{"outputs": range(256, 512)}, {"inputs": range(256, 512)}])
def test_a_slice_on_group_boundaries_reads_its_own_bytes_and_needs_no_order(tmp_path, method, part):
    lines = []
    tensors = pack_layer(round_to_int4(noise(1024, 1024), 128), method)
    weight = reader_of(tmp_path, tensors, method, 128, lines.append).read("layer", (1024, 1024), **part)
    assert (weight.group_size, weight.order, weight.codes.numel()) == (128, None, 256 * 1024 // 2)
    assert lines[-1] == "loading weights: 25%"


def test_a_slice_of_scattered_groups_is_not_padded_to_whole_ones(tmp_path):
    tensors = pack_layer(round_to_int4(noise(8, 4096), 128, desc_act=True), "gptq")
    weight = reader_of(tmp_path, tensors, "gptq", 128, desc_act=True).read("layer", (8, 4096), inputs=range(1024))
    assert len(weight.order) < 1.6 * 1024


@pytest.mark.parametrize(
    ("changes", "group_size", "message"),
    [
        ({"g_idx": None}, 32, "lack the tensor layer.g_idx"),
        ({"g_idx": torch.arange(96, dtype=torch.int32)}, 32, "g_idx does not deal the inputs into groups of 32"),
        ({}, 64, "groups of 64"),
        ({"qweight": torch.zeros(12, 64)}, 32, "qweight.*F32, not I32"),
        ({"qweight": torch.zeros(96, 8, dtype=torch.int32)}, 32, r"qweight.*\[96, 8\], not \[12, 64\]"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(tmp_path, changes, group_size, message):
    tensors = pack_layer(patterned_layer(), "gptq") | changes
    tensors = {part: tensor for part, tensor in tensors.items() if tensor is not None}
    with pytest.raises(ModelError, match=message):
        reader_of(tmp_path, tensors, "gptq", group_size, desc_act=True).read("layer", (64, 96))


def test_quantised_weights_without_a_quantization_config_are_refused(tmp_path):
    save_file({"layer.qweight": torch.zeros(12, 64, dtype=torch.int32)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"layer is quantised.*no quantization_config"):
        LinearReader(Checkpoint(tmp_path, print)).read("layer", (64, 96))


@pytest.mark.parametrize("fuse", [stacked, check_fusable])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: random_weight(8, 64), "only some of them are quantised"),
        (lambda: random_int4(8, 64, 32), "g_idx differ"),
        (lambda: random_int4(8, 32, 32, padding=32), "g_idx differ"),
    ],
)
def test_layers_that_cannot_be_computed_together_are_refused(fuse, other, message):
    with pytest.raises(ModelError, match=message):
        fuse([random_int4(8, 64, 32, padding=0), other()])
