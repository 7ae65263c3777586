"""A worker's scores as the log-probabilities that callers get."""

from headrace.bridge.results import Logprob
from headrace.engine.protocol import Score
from headrace.engine.text.vocabulary import Vocabulary

LEAST_LOGPROB = -9999.0  # JSON has no infinity


def logprob_of(vocabulary: Vocabulary, token_id: int, score: Score | None) -> Logprob:
    token, spelling = vocabulary.label(token_id)
    if score is None:
        return Logprob(token_id, token, list(spelling), None)
    likeliest = []
    for top_id, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
        top_token, top_spelling = vocabulary.label(top_id)
        likeliest.append(Logprob(top_id, top_token, list(top_spelling), _finite(logprob)))
    return Logprob(token_id, token, list(spelling), _finite(score.logprob), likeliest)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
