import tarfile

import pytest


@pytest.fixture(scope="session")
def public_logs(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("public_logs")
    with tarfile.open(shared / "public" / "logs.tar.xz") as archive:
        archive.extractall(folder)
    return folder / "logs"
