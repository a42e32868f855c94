"""The production commands: train, adopt, forget and audit. They never need a retrained model."""
