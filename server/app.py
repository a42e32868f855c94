"""The server's side of the method: the ServerApp that `flwr run .` loads.

flwr run . --stream --run-config 'command="paper" forget-class=7'
flwr run . --stream --run-config 'command="forget dir=/srv/runs/a request.classes=[7]"'

The first runs `train_and_unlearn` below. The second, like any other fedunlearn command, adds what
a real request needs around them: checks, a ledger and a receipt.
"""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

import fedunlearn

app = ServerApp()


def train_and_unlearn(
    grid: Grid, client_count: int, round_count: int, forget_class: int
) -> ArrayRecord:
    """Train on digits, and then forget a class by the method of Balordi et al."""
    run = fedunlearn.Run(grid=grid, partition={"clients": client_count})

    # Training: federated averaging takes the initial weights θ⁰ to the trained weights θ.
    with run.federation() as federation:
        initial = federation.initial_arrays
        trained = fedunlearn.Training(federation).start(grid, initial, round_count).arrays

    # Unlearning, round 1:
    #   1. Each client computes the Hessian diagonal at θ, on its forget rows and its retained rows.
    #   2. The server sums them into Hf and Hr, and scores each parameter by its information on the
    #      forget rows: ½ (Hf / (Hf + Hr))².
    #   3. In each tensor, the fraction alpha with the highest scores is reset to θ⁰.
    # Round 2:
    #   4. The clients retrain only the reset parameters, on the retained rows.
    with run.federation(classes=[forget_class]) as federation:
        strategy = fedunlearn.ResetRelearn(federation, initial, alpha=0.3)
        return strategy.start(grid, trained, num_rounds=2).arrays


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the command in the run config."""
    config = context.run_config
    if config["command"] == "paper":
        arrays = train_and_unlearn(
            grid, int(config["clients"]), int(config["rounds"]), int(config["forget-class"])
        )
        torch.save(arrays.to_torch_state_dict(), str(config["output"]))
    else:
        fedunlearn.run_command(str(config["command"]), grid)
