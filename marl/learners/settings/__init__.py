"""Each learner's settings, declared once: default, range and meaning. None imports torch."""
