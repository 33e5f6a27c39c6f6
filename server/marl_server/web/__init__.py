"""The live page, the metrics and health over HTTP."""
