"""Where clients run: the ClientApp, simulation engines and deployments."""
