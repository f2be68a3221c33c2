import gc

import hypothesis

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """A full collection would walk all that the tests import, while a call stalls."""
    gc.freeze()
