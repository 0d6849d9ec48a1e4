import secrets

import pytest
from pymongo import MongoClient

from delphi_agent.store.mongodb import MongoStore
from delphi_agent.store.sqlite import SqliteStore


@pytest.fixture(scope="session")
def mongo_client(mongodb_uri):
    with MongoClient(mongodb_uri) as client:
        yield client


@pytest.fixture
def empty_database(mongo_client):
    database = mongo_client[f"test_{secrets.token_hex(6)}"]
    yield database
    mongo_client.drop_database(database)


@pytest.fixture(scope="session")
def shared_database(mongo_client):
    """Making collections is slow, so tests take turns with one database."""
    database = mongo_client[f"test_{secrets.token_hex(6)}"]
    yield database
    mongo_client.drop_database(database)


@pytest.fixture
def database(shared_database):
    for name in shared_database.list_collection_names():
        shared_database[name].delete_many({})
    return shared_database


@pytest.fixture
async def opened():
    """Opens a store, and closes it after the test."""
    stores = []

    async def open_store(store):
        stores.append(store)
        await store.open()
        return store

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture(params=["sqlite", "mongodb"])
def connect(request, tmp_path, opened):
    """Opens one more store on the test's database, as another node would."""
    if request.param == "sqlite":
        return lambda: opened(SqliteStore(tmp_path / "store.db"))
    uri = f"{request.getfixturevalue('mongodb_uri')}/{request.getfixturevalue('database').name}"
    return lambda: opened(MongoStore(uri))


@pytest.fixture
async def store(connect):
    return await connect()
