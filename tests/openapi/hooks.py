"""Keeps schemathesis from waiting for changes that nobody makes."""

import schemathesis

WAITS = {"waitVersion", "waitRevision", "waitActive"}


@schemathesis.hook
def before_call(_context: schemathesis.HookContext, case: schemathesis.Case, _options: object) -> None:
    for fields in (case.body, case.query):
        if isinstance(fields, dict) and WAITS & fields.keys():
            fields["waitTimeout"] = 0.001
