"""Every use of the internals of torchmetrics, Lightning and the loggers."""
