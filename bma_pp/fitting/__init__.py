"""One model, from what its user wrote to its evidence, scores and predictions."""
