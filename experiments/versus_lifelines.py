"""`problems.cox` against lifelines, on two of its data sets. Both have many tied times."""

import jax
import numpy as np
import pandas as pd
from lifelines import CoxPHFitter, datasets

import nasajax as nj
from experiments.common import show

DATA = {
    "Rossi's arrests": (datasets.load_rossi(), "week", "arrest"),
    "Stanford's transplants": (
        datasets.load_stanford_heart_transplants().drop(columns=["start", "id"]),
        "stop",
        "event",
    ),
}

if __name__ == "__main__":
    for name, (frame, time, event) in DATA.items():
        theirs, X = CoxPHFitter().fit(frame, time, event), frame.drop(columns=[time, event])
        levels = nj.problems.cox(lambda x, rows: rows @ x, X, frame[time], frame[event])
        ours = nj.solve(
            levels, np.zeros(X.shape[1]), jax.random.key(0), 20_000, progress=False
        ).params
        table = pd.DataFrame({"lifelines": theirs.params_, "nasajax": np.asarray(ours)})
        table["apart, in standard errors"] = (
            table.nasajax - table.lifelines
        ) / theirs.standard_errors_
        show(name, table, float_format="{:.4f}".format)
        exact = nj.metrics.cox(X @ theirs.params_, frame[time], frame[event]) * frame[event].sum()
        print(
            f"Log partial likelihood: {-exact:.3f}, and by lifelines {theirs.log_likelihood_:.3f}"
        )
