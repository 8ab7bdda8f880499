import gc


def pytest_collection_finish():
    """Searching the imported libraries for garbage, again and again, would take a tenth of the suite's time."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
