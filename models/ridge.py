"""Ridge regression, averaged over its penalty, on Longley's nearly collinear data."""

import bma_pp as bma

data = bma.datasets.load("longley")
formula = "totemp ~ ."
prior = bma.priors.Ridge()
options = {"always": "."}
seed = 1
