"""The types that the other packages hand each other: options, records, the `Step`, and errors."""
