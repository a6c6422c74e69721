import logging

import pytest


@pytest.fixture(autouse=True)
def fallbacks(caplog):
    """If an idiom or the layout goes wrong, a user gets a plainer file and a test fails.

    A test that expects a fallback takes it out of this list.
    """
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("netdsl.importer")
    logger.addHandler(handler)
    with caplog.at_level(logging.DEBUG, logger.name):
        yield records
    logger.removeHandler(handler)
    if records:
        pytest.fail("\n".join(map(handler.format, records)), pytrace=False)
