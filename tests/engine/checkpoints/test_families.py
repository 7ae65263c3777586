from pathlib import Path

import msgspec
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.families import FAMILIES, decoder_spec
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.worker.model.shapes import shapes_of
from support.checkpoints import write_tiny_llama, write_tiny_model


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


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("chatglm", "gpt2", "gemma")])
def test_a_config_that_transformers_saved_again_means_the_same(tmp_path, family):
    before = decoder_spec(write_tiny_model(tmp_path, family))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert all(f'"{key}"' in (tmp_path / "config.json").read_text() for key in ("dtype", "rope_parameters"))
    assert decoder_spec(tmp_path) == before


def test_an_early_config_gets_llamas_defaults(tmp_path):
    spec = decoder_spec(write_tiny_llama(tmp_path, rope_theta=None, num_key_value_heads=None, tie_word_embeddings=None))
    assert (spec.rope["rope_theta"], spec.num_kv_heads, spec.tied_embeddings) == (10000, 4, False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "mamba"}, r"^[^\n]*'mamba'.* is not supported. .* listed in docs/models.md.$"),
        ({"model_type": None}, "type None"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"'hqq'.*unquantised"),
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


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"]}, "does not generate text"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "attn_factor": 0.9}}, "attn_factor"),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 0.0}}, "factor"),
        ("qwen2", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "short_factor"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mistral", {"sliding_window": 0}, "window 0"),
        ("gemma2", {"final_logit_softcapping": -1.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("chatglm", {"multi_query_attention": False}, "multi_query_attention"),
        ("chatglm", {"rmsnorm": False}, "rmsnorm"),
        ("chatglm", {"pre_seq_len": 128}, "pre_seq_len"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "gelu"}, "'gelu'"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("mixtral", {"num_experts_per_tok": 11}, "cannot take 11 of 10 experts"),
        ("qwen3_moe", {"moe_intermediate_size": 0}, "experts.width 0"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("glm4_moe", {"n_group": 3}, "10 experts cannot form 3 groups"),
        ("glm4_moe", {"topk_group": 1}, "fewer experts than the 3"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"intermediate_size": 40}, "multiples of 32"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ("qwen3_5", {"linear_num_value_heads": 6}, "6 value heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "no layer of full_attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention'"),
        ("lfm2", {"conv_L_cache": 1}, "at least 2"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "an assistant"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window in per_layer_config"),
    ],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(tmp_path, family, overrides, message):
    with pytest.raises(ModelError, match=f"with config_overrides .*{message}"):
        decoder_spec(write_tiny_model(tmp_path, family), overrides)


@pytest.mark.parametrize("stored_key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("given_key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_rope_wins_in_either_spelling(tmp_path, stored_key, given_key):
    linear = {"rope_type": "linear", "factor": 2.0}
    stored = {"rope_theta": 700.0, "rope_scaling": linear}
    if stored_key == "rope_parameters":
        stored = {"rope_theta": None, "rope_parameters": linear | {"rope_theta": 700.0}}
    folder = write_tiny_model(tmp_path, "qwen2", **stored)

    spec = decoder_spec(folder, {given_key: {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}})
    assert (spec.rope["rope_type"], spec.rope["rope_theta"], spec.max_positions) == ("yarn", 700, 4096)
    assert decoder_spec(folder, {given_key: None}).rope == {"rope_type": "default", "rope_theta": 700}
    assert decoder_spec(folder, {"rope_theta": 9.0}).rope == linear | {"rope_theta": 9}


def test_overrides_reach_the_language_model_inside_a_multimodal_one(tmp_path):
    overrides = {"sliding_window": 5, "rope_parameters": {"sliding_attention": {"rope_theta": 40.0}}}
    spec = decoder_spec(write_tiny_model(tmp_path, "gemma3"), overrides)
    assert (spec.window, spec.window_layers, spec.window_rope["rope_theta"]) == (5, (0,), 40)
    assert spec.rope == {"rope_type": "linear", "factor": 8, "rope_theta": 50000}


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    assert [family for family in FAMILIES if f"`{family}`" not in manual] == []


def test_a_few_float32_tensors_do_not_make_a_checkpoint_float32(tmp_path):
    path = write_tiny_model(tmp_path, "glm4_moe") / "model.safetensors"
    save_file({name: each.float() if ".gate." in name else each for name, each in load_file(path).items()}, path)
    assert decoder_spec(tmp_path).stored_dtype == "bfloat16"


def test_shapes_are_those_of_the_rank(tmp_path):
    spec = decoder_spec(write_tiny_model(tmp_path, "gemma2", attention_bias=True))
    shapes = shapes_of(msgspec.structs.replace(spec, quantization=Quantization("awq", 32)), rank=1, size=2)
    # The rank has channels 96 to 175, which end inside a group.
    assert [(one.outputs, one.inputs, one.bias, one.group_size, one.reordered) for one in shapes.linears] == [
        (128, 64, True, 32, False),
        (64, 64, False, 32, False),
        (80, 64, False, 32, False),
        (64, 96, False, 32, True),
    ]
    assert [(one.num_heads, one.num_kv_heads, one.window) for one in shapes.attentions] == [(2, 1, 11), (2, 1, None)]
    assert (shapes.vocab_size, shapes.table_rows, shapes.logit_cap) == (320, 176, 4)
