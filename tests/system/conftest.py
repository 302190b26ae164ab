# With `--dist loadfile --no-loadscope-reorder` these start first, so that no worker is left alone with one at the end.
LONGEST = [
    "test_gpu_compile",
    "test_native_builds",
    "test_pallas_models",
    "test_emulated",
    "test_shared_fixtures",
    "test_real_model",
    "test_installs",
]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
