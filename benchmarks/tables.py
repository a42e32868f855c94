"""The default model on real patient tables, beside a pooled model, and what a request costs.

It needs `heart.csv`, `brca.csv` and `azpro_raw.csv` (`azpro` of the R package COUNT) in `--data`.
"""

import shutil
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedunlearn
from benchmarks.scenarios import SEEDS, format_markdown
from fedunlearn.federation.server.executor import MessageExecutor
from fedunlearn.federation.server.transport import Transport
from fedunlearn.runtime.engines.executor import SimulationExecutor

TEST_FRACTION, HOLDOUT_FRACTION = 0.25, 0.1
COX_PENALIZER = 0.1
SURVIVAL_LABELS = ["time", "event"]
NON_FEATURES = ["client", "id", "holdout", "label", *SURVIVAL_LABELS]


@dataclass(frozen=True)
class Cohort:
    """The clients' rows, with the columns `client`, `id` and `holdout`, and the test rows."""

    rows: pd.DataFrame
    test: pd.DataFrame

    @property
    def is_survival(self):
        """Return whether the targets are a time and an event."""
        return "time" in self.rows


def load_cohorts(data_root, seed):
    """Return the cohorts by title. brca has FLamby's test rows, and the others random ones."""
    azpro, heart, brca = (
        pd.read_csv(data_root / f"{name}.csv") for name in ("azpro_raw", "heart", "brca")
    )
    azpro = azpro.assign(label=(azpro.pop("los") > 10).astype(int))
    azpro = azpro.assign(
        client=azpro.pop("hospital").round(1).astype(str), id=azpro.pop("rownames")
    )
    is_brca_test, generator = brca.pop("split") == "test", np.random.default_rng(seed)

    def split_table(table, is_test=None):
        is_test = generator.random(len(table)) < TEST_FRACTION if is_test is None else is_test
        table = table.assign(holdout=generator.random(len(table)) < HOLDOUT_FRACTION)
        return Cohort(table[~is_test], table[is_test])

    deaths = brca.drop(columns="time").rename(columns={"event": "label"})
    return {
        "azpro, a stay over 10 days": split_table(azpro),
        "heart": split_table(heart),
        "brca, death": split_table(deaths, is_brca_test),
        "brca, survival": split_table(brca, is_brca_test),
    }


def predict_pooled(cohort):
    """Return the test scores of a logistic or Cox regression on the pooled training rows."""
    rows = cohort.rows[~cohort.rows.holdout].reset_index(drop=True)
    columns = rows.columns.difference(NON_FEATURES)
    if cohort.is_survival:
        fitter = CoxPHFitter(penalizer=COX_PENALIZER)
        fitter.fit(rows[[*columns, *SURVIVAL_LABELS, "client"]], *SURVIVAL_LABELS, strata="client")
        return cohort.test[columns] @ fitter.params_[columns]
    model = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression())
    return model.fit(rows[columns], rows.label).predict_proba(cohort.test[columns])[:, 1]


def score_predictions(cohort, scores):
    """Return the AUROC and the log loss, or the C-index, on the test rows."""
    test = cohort.test
    if cohort.is_survival:
        return {"AUROC or C-index": concordance_index(test.time, -np.asarray(scores), test.event)}
    return {
        "AUROC or C-index": roc_auc_score(test.label, scores),
        "Log loss": log_loss(test.label, scores),
    }


def draw_requests(cohort, seed):
    """Return the arguments of `forget` by title."""
    patients = cohort.rows[~cohort.rows.holdout].sample(10, random_state=seed)
    return {
        "One patient": {"samples": patients[:1].groupby("client").id.agg(list).to_dict()},
        "Ten patients": {"samples": patients.groupby("client").id.agg(list).to_dict()},
        "The largest site": {"clients": [cohort.rows.client.mode()[0]]},
    }


def measure_request(run, request):
    """Return what `request` costs on a copy of `run`. Round trips include metadata and checks."""
    send_messages = Transport.send_messages
    with (
        TemporaryDirectory() as directory,
        mock.patch.object(Transport, "send_messages", autospec=True) as spy,
        mock.patch.object(SimulationExecutor, "execute_query", MessageExecutor.execute_query),
    ):
        spy.side_effect = send_messages
        path = shutil.copytree(run.dir, f"{directory}/run")
        copy = fedunlearn.Run(clients=run.supplied.clients, dir=path)
        copy.forget(**request)
        (entry,) = copy.ledger.itertuples()
    return {
        "Round trips": spy.call_count,
        "MB": entry.cost["bytes"] / 1e6,
        "Gradient norm": entry.details["gradient_norm"],
        "Removal": entry.removal,
    }


def measure_cohort(title, cohort, seed):
    """Return the rows of the scores' table, and those of the requests' table."""
    clients = {name: table.drop(columns="client") for name, table in cohort.rows.groupby("client")}
    task = {"task": "survival", "data": {"label": SURVIVAL_LABELS}} if cohort.is_survival else {}
    run = fedunlearn.Run(clients=clients, seed=seed, engine="inline", **task)
    run.train()
    predictions = {
        "Default": run.predict(cohort.test).iloc[:, -1],
        "Pooled": predict_pooled(cohort),
    }
    scores = [
        {"Data": title, "Model": name} | score_predictions(cohort, values)
        for name, values in predictions.items()
    ]
    costs = [
        {"Data": title, "Request": name} | measure_request(run, request)
        for name, request in draw_requests(cohort, seed).items()
    ]
    return scores, costs


def main(runner):
    """Yield the mean scores, and for requests each seed's round trips and the worst certificate."""
    scores, costs = [], []
    for seed in SEEDS:
        for title, cohort in load_cohorts(runner.data_root, seed).items():
            score_rows, cost_rows = measure_cohort(title, cohort, seed)
            scores, costs = scores + score_rows, costs + cost_rows
    means = pd.DataFrame(scores).groupby(["Data", "Model"], sort=False).mean()
    cells = means.map("{:.4f}".format, na_action="ignore").fillna("")
    yield "table_scores", format_markdown(cells.reset_index())
    formatters = {
        "Round trips": lambda counts: ", ".join(map(str, counts)),
        "MB": lambda sizes: f"{sizes.mean():.1f}",
        "Gradient norm": lambda norms: f"{norms.max():.0e}",
        "Removal": lambda removals: ", ".join(removals.unique()),
    }
    cells = pd.DataFrame(costs).groupby(["Data", "Request"], sort=False).agg(formatters)
    yield "table_requests", format_markdown(cells.reset_index())
