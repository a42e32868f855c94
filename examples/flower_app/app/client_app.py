from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedunlearn  # added
from app import task

app = ClientApp()


def load_data(context):
    config = context.node_config
    return task.load_data(config["partition-id"], config["num-partitions"])


@app.train()
def train(message, context):
    net, (loader, _) = task.Net(), load_data(context)
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    epoch_count = context.run_config["local-epochs"]
    loss = task.train(net, loader, epoch_count, message.content["config"]["lr"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


fedunlearn.add_unlearning(app, model=task.Net(), data=load_data)  # added
