"""transformers as the reference, kept off the network."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers


def processor(name, **settings):
    return getattr(transformers, name)(**settings)
