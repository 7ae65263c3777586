"""A real model on the tuned CPU back end, against transformers in float32."""

import torch
from transformers import AutoTokenizer

from headrace.engine.checkpoints.download import fetch_snapshot
from headrace.engine.checkpoints.families import decoder_spec
from support.checkpoints import SMOLLM
from support.steps import generate, load_oracle, open_runner, oracle_logits

TOLERANCE = 1e-3
QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about a water mill.",
    "What is 17 times 23? Show your working.",
    "Translate into French: the river is high this spring.",
    "Write a Python function that reverses a linked list.",
    "Give me a JSON object that describes a bicycle.",
    "List five animals that live in rivers.",
    "你好，请介绍一下你自己。",
    "Summarise this log.\n" + "".join(f"Day {day}: the level was {day * 37 % 90} cm.\n" for day in range(1, 21)),
    "🦦🦦🦦",
]
TEXTS = [
    "The",
    "Once upon a time, in a village under the mountains,",
    "def fibonacci(n):\n    ",
    "SELECT name, COUNT(*) FROM",
    "1, 1, 2, 3, 5, 8, 13,",
    "Der schnelle braune Fuchs springt",
    "Dear Ms. Okafor,\n\nThank you for your letter of",
    "# Installation\n\n```bash\n",
    "Theorem. Every bounded monotone sequence converges.\nProof.",
    "   \n\t\n",
]


def test_greedy_tokens_and_logits_match_transformers():
    folder = fetch_snapshot(SMOLLM, print, decoder_spec)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True) + TEXTS
    prompts = tokenizer(texts).input_ids
    runner = open_runner(folder, num_blocks=256, max_model_len=1024)
    assert runner.ready.kernels == "cpu"
    assert max(map(len, prompts)) > runner.ready.max_batch_tokens

    answers, logits = generate(runner, prompts, 64)

    oracle = load_oracle(folder)
    for text, prompt, answer, ours in zip(texts, prompts, answers, logits, strict=True):
        # Fed our tokens, the oracle shows at each position what it would have chosen, and by what margin.
        expected = oracle_logits(oracle, prompt, answer)
        assert (ours - expected).abs().max() < TOLERANCE, text
        margins = expected.amax(-1) - expected[torch.arange(64), answer]
        assert margins.max() < TOLERANCE, text
