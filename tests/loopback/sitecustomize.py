"""Keeps a new Python process on loopback, as its parent is. Python imports this file as it starts."""

import loopback_guard

loopback_guard.install(setattr)
