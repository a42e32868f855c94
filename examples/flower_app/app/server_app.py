from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import fedunlearn  # added
from app.task import Net

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    model, directory, nodes = Net(), config["run-dir"], config["nodes"]
    strategy = FedAvg(fraction_evaluate=0, min_available_nodes=nodes)
    strategy = fedunlearn.wrap_strategy(strategy, model=model, dir=directory, nodes=nodes)  # added
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
    )
    if config["forget"]:  # added
        print(strategy.forget(grid, clients=config["forget"].split(",")))  # added
