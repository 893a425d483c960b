"""Suppression of library logging."""

import logging

from nnslim.utils.log_suppression import suppress_logging


def test_suppression_contexts_exit_in_any_order():
    first, second = suppress_logging(logging.WARNING), suppress_logging(logging.ERROR)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert logging.root.manager.disable == logging.ERROR
    second.__exit__(None, None, None)
    assert logging.root.manager.disable == logging.NOTSET
