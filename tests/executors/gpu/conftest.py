"""The order of the GPU tests."""


def pytest_collection_modifyitems(items):
    """The stand-in's test is by far the longest. Started first, it runs while other workers do the rest."""
    items.sort(key=lambda item: item.path.name != "test_on_standin.py")
