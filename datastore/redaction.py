"""Removes a file's own text from validation problems, for files that may contain secrets.

A typo can move a secret anywhere: `{key:sk-…}` makes it a field name, and wrong indentation appends
it to the previous value. The line number still locates the problem.
"""

from datastore.documents import Document
from datastore.spec import Problem

# The keys of these mappings are user-defined.
_USER_KEYED_FIELDS = ("data", "stringData", "headers")


def redact_problem(problem: Problem, document: Document) -> Problem:
    path, cause = problem
    value = document.find_nearest(path).data
    if value and isinstance(value, str | list | dict):
        cause = cause.replace(repr(value), "'...'")
    if cause.startswith("unknown field") or (len(path) > 1 and path[-2] in _USER_KEYED_FIELDS):
        path = path[:-1]
    return Problem(path, cause)
