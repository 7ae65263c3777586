import msgspec
import pytest
from transformers import AutoConfig

from headrace.bridge.errors import ModelError
from headrace.engine.models.families import decoder_spec
from headrace.engine.models.spec import DecoderSpec
from support.checkpoints import write_tiny_llama


def test_a_llama_config_becomes_plain_data(tmp_path):
    spec = decoder_spec(write_tiny_llama(tmp_path, tied=True, mlp_bias=True))
    assert msgspec.json.decode(msgspec.json.encode(spec), type=DecoderSpec) == DecoderSpec(
        family="llama",
        num_layers=2,
        hidden_size=64,
        intermediate_size=176,
        num_heads=4,
        num_kv_heads=2,
        head_dim=16,
        vocab_size=320,
        max_positions=2048,
        norm_eps=1e-5,
        rope={"rope_type": "default", "rope_theta": 50000.0},
        tied_embeddings=True,
        mlp_bias=True,
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 700.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {
            "rope_theta": None,
            "torch_dtype": None,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0},
        },
    ],
    ids=["type", "rope_type", "rope_parameters"],
)
def test_every_spelling_of_rope_is_read(tmp_path, spelling):
    rope = decoder_spec(write_tiny_llama(tmp_path, **spelling)).rope
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 2, 700)


def test_a_config_that_transformers_saved_again_means_the_same(tmp_path):
    before = decoder_spec(write_tiny_llama(tmp_path))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert {"dtype", "rope_parameters"} <= msgspec.json.decode((tmp_path / "config.json").read_bytes()).keys()
    assert decoder_spec(tmp_path) == before


def test_an_early_config_gets_llamas_defaults(tmp_path):
    spec = decoder_spec(write_tiny_llama(tmp_path, rope_theta=None, num_key_value_heads=None, tie_word_embeddings=None))
    assert (spec.rope["rope_theta"], spec.num_kv_heads, spec.tied_embeddings) == (10000, 4, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "mamba"}, r"'mamba'.*Supported: llama"),
        ({"model_type": None}, r"type None.*Supported: llama"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"'fp8'.*bfloat16"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, r"'dynamic'.*Supported: default, linear, llama3"),
        ({"rope_scaling": {"rope_type": "banana"}}, "banana"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"num_hidden_layers": 0}, "num_layers 0"),
        ({"head_dim": 15}, "head_dim"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
)
def test_what_the_decoder_cannot_run_is_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(ModelError, match=message):
        decoder_spec(write_tiny_llama(tmp_path, **overrides))


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_a_missing_or_broken_config_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        decoder_spec(tmp_path)


def test_code_in_the_folder_never_runs(tmp_path):
    write_tiny_llama(tmp_path, auto_map={"AutoConfig": "custom.Config"})
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    assert decoder_spec(tmp_path).family == "llama"
