"""Turns each line of standard input into a durable job, then prints the answers. It needs no torch and no model.

export HEADRACE_BRIDGE=redis://127.0.0.1:6379 HEADRACE_QUEUE=demo
headrace engine HuggingFaceTB/SmolLM2-135M-Instruct    # a consumer: start any number, on any host, at any time
echo "What is a headrace?" | python examples/producer.py
"""

import sys

from headrace import Headrace

with Headrace() as llm:
    questions = [line.strip() for line in sys.stdin if line.strip()]
    # With the key, a second run finds the first one's jobs instead of making new ones.
    jobs = [
        llm.enqueue([{"role": "user", "content": question}], max_tokens=64, idempotency_key=f"demo:{question}")
        for question in questions
    ]
    for job in jobs:
        print(job.id, repr(job.result().text))
