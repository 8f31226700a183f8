import contextlib
import gc
import os
import pathlib

import hypothesis
import jax
import matplotlib
import pytest

# The suite is mostly compiling. So XLA optimises no machine code, unless a test asks for
# `optimised`. Programs are kept from one run to the next.
SETTINGS = {
    "jax_disable_most_optimizations": True,
    "jax_compilation_cache_dir": str(pathlib.Path.home() / ".cache" / "nasajax-tests"),
    "jax_persistent_cache_min_compile_time_secs": 0.1,
    "jax_traceback_in_locations_limit": 0,
}
for name, value in SETTINGS.items():
    if name.upper() not in os.environ:
        os.environ[name.upper()] = str(value)  # For the processes that tests start.
        jax.config.update(name, value)
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(100_000, 50, 1000)  # Tracing makes many small objects.
matplotlib.use("Agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def optimised():
    """Compiles as users do, for tests of the compiler and those that mostly run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def pytest_configure(config):
    config.addinivalue_line("markers", "reviewed: the default keeps `newton` and `metric`")
    config.addinivalue_line("markers", "judged: solutions get their `excess` and `settled`")
    config.addinivalue_line("markers", "slow: left out, unless -m asks for it")
    config.addinivalue_line("markers", "slow_but(*ids): all its cases but these are slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (kept := item.get_closest_marker("slow_but")) and item.callspec.id not in kept.args:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _quick_default(request):
    # Each of these takes several times as long to compile as the steps, so a test must ask for it.
    from tests.common import steps_only, unjudged

    with contextlib.ExitStack() as stack:
        for marker, without in ("reviewed", steps_only), ("judged", unjudged):
            if not (request.node.get_closest_marker(marker) or os.environ.get(marker.upper())):
                stack.enter_context(without())
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets, which the project may not ship."""
    folder = pathlib.Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are absent")
    return folder


@pytest.fixture
def compilations():
    """A context manager that yields the list of programs that XLA compiles within it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
