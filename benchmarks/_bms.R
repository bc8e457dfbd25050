# Times BMS on a table whose first column is the response. Arguments: file, mode, predictors, seed.
suppressMessages(library(BMS))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])[, seq_len(as.integer(arguments[3]) + 1)]
set.seed(as.integer(arguments[4]))
seconds <- system.time(fit <- bms(
  data, mcmc = arguments[2], burn = 10000, iter = 100000, g = 41^2, mprior = "uniform",
  user.int = FALSE
))[["elapsed"]]
cat(seconds, coef(fit, order.by.pip = FALSE)[, "PIP"], "\n")
