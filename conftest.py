"""Skips a test module that needs a package which a GPU host may lack, so that the others can run there."""

import pytest

OPTIONAL = {"datasets", "hatchling", "hypothesis", "jsonschema", "llguidance", "matplotlib", "pandas", "peft"}
OPTIONAL |= {"boto3", "flask", "moto", "s3fs"}
OPTIONAL |= {"polars", "pydantic", "ray", "scipy"}


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and (cause.name or "").split(".")[0] in OPTIONAL:
                pytest.skip(f"{self.nodeid} needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)
