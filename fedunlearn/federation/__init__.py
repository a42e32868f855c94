"""The client side and the server side of federated queries and training rounds."""
