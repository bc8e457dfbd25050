"""More cores, more models and more rows."""

from functools import partial

import bma_pp as bma
from benchmarks._apart import apart
from benchmarks._studies import (
    eight_sampled,
    exact_subsets,
    grouped_data,
    hierarchy,
    regression_data,
    regressions,
    sample_smc,
)
from benchmarks.harness import Row, timed

compare = partial(bma.compare, seed=1, progress=False)


def run(quick):
    for rows in (500, 5000)[: 2 - quick]:
        (one, serial, _), (two, shared, _) = (apart(sampled, rows, cores) for cores in (1, 2))
        note = "equal numbers" if one.equals(two) else "THE NUMBERS DIFFER"
        case = f"Eight SMC models of {rows:,} rows, on two cores"
        yield Row(case, shared, serial, "one core", target=1.6, note=note)

    count, few = (100, 2) if quick else (1000, 20)
    _, ours, memory = apart(many_exact, count)
    case = f"{count:,} exact models, with stacking and predictions"
    peer = apart(few_by_pymc, few)[1]
    yield Row(case, ours, peer, f"pm.sample_smc on {few}", target=1, note=f"{memory:.2f} GB")

    for words, job, size in [
        ("SMC on {:,} rows", partial(rows_fitted, noise="logistic"), 100_000),
        ("Exact on {:,} rows", partial(rows_fitted, noise="known"), 1_000_000),
        ("Predicting {:,} rows", rows_predicted, 100_000),
        ("A hierarchy of {:,} groups", groups_fitted, 1_000),
    ]:
        size //= 10 if quick else 1
        usual = apart(job, size // 10)[0]
        seconds, _, memory = apart(job, size)
        baseline = f"10 × the time for {size // 10:,}"
        yield Row(words.format(size), seconds, 10 * usual, baseline, note=f"{memory:.2f} GB")


def sampled(rows, cores):
    return compare(eight_sampled(), regression_data(rows), cores=cores).summary()


def many_exact(count):
    result = compare(exact_subsets(count), regression_data(100, 10), cores=2)
    new = {"X": regression_data(100, 10, seed=1)["X"]}
    return result.summary(), [result.predict(new, weights=w).summary() for w in ("bma", "stacking")]


def few_by_pymc(count):
    for factory in list(exact_subsets(1000).values())[:: 1000 // count]:
        sample_smc(factory(regression_data(100, 10)))


def rows_fitted(rows, noise):
    models, data = regressions([(0, 1, 2)], [noise]), regression_data(rows)
    return timed(lambda: compare(models, data).summary())[1]


def rows_predicted(rows):
    models = regressions([(0, 1, 2)], ["known", "normal", "student"])
    result = compare(models, regression_data(200), cores=1)
    new = {"X": regression_data(rows, seed=1)["X"]}
    return timed(lambda: result.predict(new, weights=[1, 1, 1]).summary())[1]


def groups_fitted(groups):
    data = grouped_data(groups)
    return timed(lambda: compare([hierarchy], data).summary())[1]
