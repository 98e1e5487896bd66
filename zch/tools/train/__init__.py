"""From a log to a trained model: what `zch train` and the demo run."""
