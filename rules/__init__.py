"""The calculus, one file a family of operators. Importing this package registers every rule in it."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
