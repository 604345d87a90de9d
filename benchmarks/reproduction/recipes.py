"""The options of each run, as `Tagger` takes them. None was chosen on a test file."""

from typing import Any

Options = dict[str, Any]

# Piatkowski (2011): every attribute on states and edges, and plain steps without a penalty.
PUBLISHED = {
    "weights": "observed",
    "init_weight": 0.05,
    "schedule": "constant",
    "batch_size": 256,
    "lr": 0.01,
    "epochs": 50,
    "l2": 0,
}
PUBLISHED_SGD = PUBLISHED | {"optimizer": "sgd"}
PUBLISHED_SMD = PUBLISHED | {"optimizer": "smd", "meta_lr": 0.01, "trace_decay": 0.75}

# The weights and the objective that CRFsuite has by default.
LIKE_CRFSUITE = {"template": "conll2000", "weights": "observed", "l2": 1}

# (name, corpus, options). The published JNLPBA results name only one batch size, 8. So that recipe
# runs both with it and with CoNLL-2000's.
_JNLPBA = {"template": "jnlpba", "weights": "observed"}
FOR_ACCURACY = [
    ("published recipe, SGD, batch 256", "jnlpba", _JNLPBA | PUBLISHED_SGD),
    ("published recipe, SMD, batch 256", "jnlpba", _JNLPBA | PUBLISHED_SMD),
    ("published recipe, SGD, batch 8", "jnlpba", _JNLPBA | PUBLISHED_SGD | {"batch_size": 8}),
    ("published recipe, SMD, batch 8", "jnlpba", _JNLPBA | PUBLISHED_SMD | {"batch_size": 8}),
    ("published features, our settings", "jnlpba", _JNLPBA | {"l2": 1}),
    ("our best", "jnlpba", {"template": "entities", "l2": 4}),
    ("our best", "conll2000", {"template": "default"}),
]


def flags(options: Options) -> list[str]:
    """The same options for `crf-torch train`."""
    words = []
    for name, value in options.items():
        name = name.replace("_", "-")
        is_switch = isinstance(value, bool)
        words += [f"--{'no-' * (not value)}{name}"] if is_switch else [f"--{name}", str(value)]
    return words
