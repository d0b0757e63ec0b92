"""Checks greedy answers against llama.cpp alone, so that a token lost or repeated at a seam shows."""

from tests.support.logits import Direct


def broken_answers(weights, prompts_and_answers, length):
    """How many greedy answers of a generated model have a character that it would not write there, or too few."""

    def is_whole(prompt, answer):
        direct.clear()
        logits = direct.read(list(prompt.encode()))
        for token in answer.encode():
            if logits[token] < logits.max() - 0.1 * logits[32:127].std():
                return False
            logits = direct.read([token])
        return len(answer) == length

    with Direct(weights, context_tokens=2048) as direct:
        return sum(not is_whole(*each) for each in prompts_and_answers)
