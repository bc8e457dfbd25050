"""Verbal scales for Bayes factors and inclusion probabilities."""

import math

# Kass and Raftery (1995), "Bayes factors", section 3.2.
_STRENGTHS = ((150, "very strong"), (20, "strong"), (3, "positive"))


def strength(log_bayes_factor: float) -> str:
    """Name the weight of evidence, whichever side it favours."""
    if math.isnan(log_bayes_factor):
        return "undefined"
    for bound, word in _STRENGTHS:
        if abs(log_bayes_factor) > math.log(bound):
            return word
    return "weak"


def inclusion_reading(probability: float) -> str:
    """Put a posterior inclusion probability into words."""
    if probability > 0.75:
        return "strong support"
    if probability > 0.5:
        return "more likely in than out"
    if probability >= 0.25:
        return "inconclusive"
    if probability >= 0.1:
        return "strong evidence against"
    return "almost surely irrelevant"
