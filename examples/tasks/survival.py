"""A Cox model over three hospitals, on made-up patients: a risk that grows with age and smoking."""

import numpy as np
import pandas as pd

import fedunlearn


def make_patients(seed, count=400):
    generator = np.random.default_rng(seed)
    age, smoker = generator.normal(60, 10, count), generator.choice(["no", "yes"], count)
    days = generator.exponential(900 / np.exp(0.07 * (age - 60) + 0.7 * (smoker == "yes")))
    follow_up = generator.uniform(200, 1500, count)
    time, died = np.minimum(days, follow_up).round(), days < follow_up
    return pd.DataFrame({"age": age, "smoker": smoker, "days": time, "died": died})


clients = {name: make_patients(seed) for seed, name in enumerate(["east", "north", "west"])}
test = make_patients(seed=9)
settings = {"task": "survival", "data": {"label": ["days", "died"]}}

run = fedunlearn.Run("linear", clients, test=test, **settings)
run.train()
result = run.forget(clients=["north"])
print(result, result.table.retain_test_c_index, run.coefficients, run.predict(test[:3]), sep="\n")
