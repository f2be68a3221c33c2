"""The cascade: voice activity, recognition, a language model and synthesis.

The server imports each stage's module to check its config, so those modules stay light. A stage
imports its model's module when it is built, which happens only in the stage's own process.
"""
