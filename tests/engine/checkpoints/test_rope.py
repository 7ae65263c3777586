import pytest
import torch

from headrace.engine.checkpoints.families import decoder_spec
from headrace.engine.checkpoints.rope import rotary_tables
from support.checkpoints import write_tiny_qwen2
from support.steps import load_oracle

CONTEXT = 131_072
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [1 + i / 3 for i in range(64)]}
SCALINGS = {
    "none": None,
    "linear": {"type": "linear", "factor": 3.0},
    "llama3": LLAMA3,
    "yarn": YARN,
    "yarn-tuned": YARN | {"factor": 3.0, "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3},
    "yarn-untruncated": YARN | {"truncate": False, "mscale": 0.7, "mscale_all_dim": 1.1},
    "longrope": LONG_ROPE,
}


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_tables_equal_transformers_far_into_the_context(tmp_path, scaling):
    folder = write_tiny_qwen2(tmp_path, head_dim=128, rope_theta=1e6, rope_scaling=scaling)
    positions = torch.arange(0, CONTEXT, 257)
    expected = load_oracle(folder).model.rotary_emb(torch.zeros(1), positions[None])
    for ours, theirs in zip(rotary_tables(decoder_spec(folder).rope, 128, CONTEXT), expected, strict=True):
        torch.testing.assert_close(ours[positions], theirs[0, :, :64], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("scaling", "context"), [(YARN, CONTEXT), (LLAMA3, 40_960), (LONG_ROPE, 40_960)])
def test_yarn_alone_sets_the_context(tmp_path, scaling, context):
    folder = write_tiny_qwen2(tmp_path, head_dim=128, max_position_embeddings=40_960, rope_scaling=scaling)
    assert decoder_spec(folder).max_positions == context
