"""An RQ task that hands its work to a durable job, which goes on even if RQ's worker is killed.

export HEADRACE_BRIDGE=redis://127.0.0.1:6379 HEADRACE_QUEUE=demo
headrace engine HuggingFaceTB/SmolLM2-135M-Instruct
cd examples && rq worker --url $HEADRACE_BRIDGE
rq enqueue --url $HEADRACE_BRIDGE rq_tasks.summarise "The river rose overnight."
"""

from rq import get_current_job

from headrace import Headrace

llm = Headrace()


def summarise(text: str) -> str:
    task = get_current_job()
    messages = [{"role": "user", "content": f"Summarise: {text}"}]
    # When RQ runs the task again, its id finds the same job.
    job = llm.enqueue(messages, max_tokens=64, temperature=0, idempotency_key=task.id if task else None)
    return job.result().text
