"""Programs built on the features: the report, commands, the executor and saved checkpoints."""
