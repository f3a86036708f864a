import pytest
from harness import Server, millrace


def make_model(directory):
    millrace("synth", "--preset=tiny", "--layout=deltafin", "model", cwd=directory)
    return directory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    running = Server(make_model(tmp_path_factory.mktemp("shared")), "--states=memory")
    yield running
    running.stop()


@pytest.fixture
def start(tmp_path):
    """Starts servers of a test's own, on one model in `tmp_path`."""
    started = []
    make_model(tmp_path)

    def start_one(*flags, **options):
        started.append(Server(tmp_path, *flags, **options))
        return started[-1]

    yield start_one
    for running in started:
        running.stop()
