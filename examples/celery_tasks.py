"""Celery tasks that call the model. The workers stay small, and their requests share the engines' batches.

export HEADRACE_BRIDGE=redis://127.0.0.1:6379 HEADRACE_QUEUE=demo
headrace engine HuggingFaceTB/SmolLM2-135M-Instruct
cd examples && celery -A celery_tasks worker --concurrency 8
python -c 'from celery_tasks import summarise; print(summarise.delay("The river rose overnight.").get())'
"""

import os

from celery import Celery  # type: ignore[import-untyped]

from headrace import Headrace, Unavailable

app = Celery(broker=os.environ["HEADRACE_BRIDGE"], backend=os.environ["HEADRACE_BRIDGE"])
llm = Headrace()  # It connects on first use, so Celery may fork after this.


@app.task(autoretry_for=(Unavailable,), retry_backoff=True, max_retries=10)  # type: ignore[untyped-decorator]
def summarise(text: str) -> str:
    return llm.chat(f"Summarise: {text}", max_tokens=64, temperature=0).text
